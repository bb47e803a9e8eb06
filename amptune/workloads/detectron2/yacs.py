"""YAML configs, trained by DefaultTrainer."""

import inspect
import shlex
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

from detectron2.config import get_cfg
from detectron2.engine import DefaultTrainer, hooks
from torch import nn

from amptune.errors import AmptuneError, suggest
from amptune.formats import yaml_text
from amptune.formats.files import comment, relative
from amptune.spec import Settings
from amptune.workloads.detectron2.style import Changes, Style, lookup
from amptune.workloads.source import rescaled

REGISTER = "amptune.workloads.detectron2.register"
_COUNTS = ("SOLVER.MAX_ITER", "SOLVER.STEPS", "SOLVER.WARMUP_ITERS", "SOLVER.CHECKPOINT_PERIOD", "TEST.EVAL_PERIOD")


class Yacs(Style):
    file = "detectron2_config.yaml"
    device_key, weights_key = "MODEL.DEVICE", "MODEL.WEIGHTS"
    output_key, workers_key = "OUTPUT_DIR", "DATALOADER.NUM_WORKERS"

    def __init__(self, source: Path, setup: Callable[..., Any] | None) -> None:
        """`setup` may take the config, to add its keys, and may return a subclass of DefaultTrainer."""
        super().__init__(source, setup)
        import_module(REGISTER)
        self._blank = get_cfg()
        returned = None
        if setup is not None:
            returned = setup(self._blank) if inspect.signature(setup).parameters else setup()
        is_trainer = isinstance(returned, type) and issubclass(returned, DefaultTrainer)
        self._trainer: Any = returned if is_trainer else DefaultTrainer

    def read(self, file: Path, changes: Changes) -> Any:
        cfg = self._blank.clone()
        try:
            cfg.merge_from_file(str(file))
        except KeyError as error:
            raise AmptuneError(f"{file}: {error.args[0]}; add your own keys in workload.setup") from None
        for key, value in changes.items():
            node = cfg
            for part in key.split("."):
                if not hasattr(node, "keys") or part not in node:
                    raise AmptuneError(f"the config has no {key}; {suggest(part, getattr(node, 'keys', list)())}")
                node = node[part]
            try:
                cfg.merge_from_list([key, float(value) if isinstance(node, float) and type(value) is int else value])
            except (ValueError, AssertionError) as error:
                raise AmptuneError(str(error)) from None
        return cfg

    def defaults(self, cfg: Any, gpus: int) -> dict[str, Any]:
        solver = DefaultTrainer.auto_scale_workers(cfg, gpus).SOLVER
        precision = "fp16" if solver.AMP.ENABLED else "fp32"
        return {"precision": precision, "lr": solver.BASE_LR, "batch_size": solver.IMS_PER_BATCH}

    def changes(self, cfg: Any, settings: Settings, schedule_factor: float) -> Changes:
        changes = {
            "SOLVER.AMP.ENABLED": settings.precision == "fp16",
            "SOLVER.BASE_LR": settings.lr,
            "SOLVER.IMS_PER_BATCH": settings.batch_size,
            "SOLVER.REFERENCE_WORLD_SIZE": 0,  # the rate is final
        }
        if cfg.SOLVER.REFERENCE_WORLD_SIZE:  # its schedule is for its own batch size, whatever ran
            schedule_factor = cfg.SOLVER.IMS_PER_BATCH / settings.batch_size
        if end := cfg.SOLVER.get("BASE_LR_END"):
            changes["SOLVER.BASE_LR_END"] = end * settings.lr / cfg.SOLVER.BASE_LR
        return {**changes, **{key: rescaled(lookup(cfg, key), schedule_factor) for key in _COUNTS}}

    def render(self, cfg: Any, changes: Changes, extras: dict[str, Any], base_batch_size: int, folder: Path) -> str:
        tree: dict[str, Any] = {}
        for key, value in {**changes, **({"MODEL.META_ARCHITECTURE": "AmptuneModel"} if extras else {})}.items():
            *parents, leaf = key.split(".")
            node = tree
            for part in parents:
                node = node.setdefault(part, {})
            node[leaf] = list(value) if isinstance(value, tuple) else value
        text = yaml_text.dump({"_BASE_": relative(self.source, folder), **tree})
        if extras:
            own = {"META_ARCHITECTURE": cfg.MODEL.META_ARCHITECTURE, **{k.upper(): v for k, v in extras.items()}}
            own["BASE_BATCH_SIZE"] = base_batch_size
            text += comment(f"Needs this line at the top of your training script:  import {REGISTER}")
            text += yaml_text.dump({"AMPTUNE": own})
            return text + comment("To save the step at which a long run goes wrong, add:\nGUARD: output/guard", "  ")
        options = _section_as_options(cfg, base_batch_size)
        return text + comment(
            "To go on from an earlier run's checkpoint, use the `resume` command that the search printed:\n"
            "with --resume alone, detectron2 would put that run's rate back.\n"
            f"To save the step at which a long run goes wrong, put `import {REGISTER}`\n"
            f"in your script, and end the command with: {options} AMPTUNE.GUARD output/guard"
        )

    def commands(self, cfg: Any, base: Settings, winner: Settings, extras: dict[str, Any]) -> tuple[str, str]:
        train = f"python train_net.py --config-file {{study}}/{self.file} --num-gpus {winner.gpus}"
        line = f"  # after adding to the script: import {REGISTER}"
        options = "" if extras else f" {_section_as_options(cfg, base.batch_size)}"
        return train + line * bool(extras), f"{train} --resume{options} AMPTUNE.RESUME_FROM CHECKPOINT{line}"

    def as_data(self, cfg: Any) -> Any:
        return cfg

    def workers(self, cfg: Any) -> int:
        return int(cfg.DATALOADER.NUM_WORKERS)

    def cudnn_benchmark(self, cfg: Any) -> bool:
        return bool(cfg.CUDNN_BENCHMARK)

    def model(self, cfg: Any) -> nn.Module:
        return self._trainer.build_model(cfg)

    def loader(self, cfg: Any) -> Any:
        return self._trainer.build_train_loader(cfg)

    def optimizer(self, cfg: Any, model: nn.Module) -> Any:
        return self._trainer.build_optimizer(cfg, model)

    def scheduler(self, cfg: Any, optimizer: Any) -> Any:
        return self._trainer.build_lr_scheduler(cfg, optimizer)

    def trainer(self, cfg: Any) -> Any:
        trainer = self._trainer(cfg)
        trainer.resume_or_load(resume=False)
        trainer._hooks = [hook for hook in trainer._hooks if isinstance(hook, hooks.LRScheduler)]
        return trainer


def _section_as_options(cfg: Any, base_batch_size: int) -> str:
    """For a file with no AMPTUNE section, which trains without the import. detectron2 refuses these without it."""
    return (
        f"MODEL.META_ARCHITECTURE AmptuneModel AMPTUNE.META_ARCHITECTURE {shlex.quote(cfg.MODEL.META_ARCHITECTURE)} "
        f"AMPTUNE.BASE_BATCH_SIZE {base_batch_size}"
    )
