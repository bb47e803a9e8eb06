"""Python configs, trained as detectron2's lazyconfig_train_net.py does."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import LazyConfig, instantiate
from detectron2.engine import AMPTrainer, SimpleTrainer, hooks
from detectron2.engine.defaults import create_ddp_model
from detectron2.solver import LRMultiplier
from omegaconf import OmegaConf
from torch import nn

from amptune.errors import AmptuneError, suggest
from amptune.formats.files import relative
from amptune.spec import Settings
from amptune.workloads.detectron2.style import Changes, Style
from amptune.workloads.source import access, literal, remark, rescaled

_COUNTS = ("train.max_iter", "train.eval_period", "train.checkpointer.period")  # lr_multiplier is relative


class Lazy(Style):
    file = "detectron2_config.py"
    device_key, weights_key = "train.device", "train.init_checkpoint"
    output_key, workers_key = "train.output_dir", "dataloader.train.num_workers"

    def __init__(self, source: Path, setup: Callable[..., Any] | None) -> None:
        super().__init__(source, setup)
        if setup is not None:
            setup()

    def read(self, file: Path, changes: Changes) -> Any:
        cfg = LazyConfig.load(str(file))
        for key in ("model", "dataloader", "optimizer", "lr_multiplier", "train"):
            if key not in cfg:
                raise AmptuneError(f"{file} has no `{key}`: is it a LazyConfig for training?")
        for key, value in changes.items():
            parent, _, leaf = key.rpartition(".")
            node = OmegaConf.select(cfg, parent, default=None) if parent else cfg
            if not OmegaConf.is_config(node):
                raise AmptuneError(f"the config has no {parent}")
            # A call may take arguments that the config leaves at their defaults.
            if OmegaConf.is_dict(node) and leaf not in node.keys() and "_target_" not in node:  # noqa: SIM118
                raise AmptuneError(f"the config has no {key}; {suggest(leaf, node.keys())}")
            OmegaConf.update(cfg, key, value, merge=False)
        return cfg

    def defaults(self, cfg: Any, gpus: int) -> dict[str, Any]:
        precision = "fp16" if cfg.train.amp.enabled else "fp32"
        return {"precision": precision, "lr": cfg.optimizer.lr, "batch_size": cfg.dataloader.train.total_batch_size}

    def changes(self, cfg: Any, settings: Settings, schedule_factor: float) -> Changes:
        changes = {
            "train.amp.enabled": settings.precision == "fp16",
            "optimizer.lr": settings.lr,
            "dataloader.train.total_batch_size": settings.batch_size,
            **{key: rescaled(old, schedule_factor) for key in _COUNTS if (old := OmegaConf.select(cfg, key))},
        }
        if own := OmegaConf.select(cfg, "optimizer.params.base_lr"):
            changes["optimizer.params.base_lr"] = own * settings.lr / cfg.optimizer.lr
        return changes

    def render(self, cfg: Any, changes: Changes, extras: dict[str, Any], folder: Path) -> str:
        text = "from pathlib import Path\n\nfrom detectron2.config import LazyConfig\n\n"
        source = literal(relative(self.source, folder))
        text += f"globals().update(LazyConfig.load(str(Path(__file__).parent / {source})))\n\n"
        for key, value in changes.items():
            text += f"{access([int(p) if p.isdigit() else p for p in key.split('.')])} = {literal(value)}\n"
        text += "\n" + remark("The fp32 allowlist; fp32_allowlist.yaml has the evidence for each entry")
        text += f"model.amptune = {literal({'fp32': [], **extras})}\nmodel.amptune.target = model._target_\n"
        text += 'model._target_ = "amptune.workloads.detectron2.model.build_lazy"\n\n'
        return text + remark(
            'To save the step at which a long run goes wrong, add:\nmodel.amptune.guard = "output/guard"'
        )

    def command(self, winner: Settings, extras: dict[str, Any]) -> str:
        return f"python tools/lazyconfig_train_net.py --config-file {{study}}/{self.file} --num-gpus {winner.gpus}"

    def model(self, cfg: Any) -> nn.Module:
        return instantiate(cfg.model).to(cfg.train.device)

    def loader(self, cfg: Any) -> Any:
        return instantiate(cfg.dataloader.train)

    def optimizer(self, cfg: Any, model: nn.Module) -> Any:
        cfg = copy.deepcopy(cfg)
        cfg.optimizer.params.model = model
        return instantiate(cfg.optimizer)

    def scheduler(self, cfg: Any, optimizer: Any) -> Any:
        return LRMultiplier(optimizer, instantiate(cfg.lr_multiplier), cfg.train.max_iter)

    def finds_unused_parameters(self, cfg: Any) -> bool:
        return bool(OmegaConf.select(cfg, "train.ddp.find_unused_parameters"))

    def trainer(self, cfg: Any) -> Any:
        model = self.model(cfg)
        optimizer, loader = self.optimizer(cfg, model), self.loader(cfg)
        DetectionCheckpointer(model).load(cfg.train.init_checkpoint)
        kind = AMPTrainer if cfg.train.amp.enabled else SimpleTrainer
        trainer = kind(create_ddp_model(model, **cfg.train.ddp), loader, optimizer)
        trainer.register_hooks([hooks.LRScheduler(scheduler=self.scheduler(cfg, optimizer))])
        return trainer
