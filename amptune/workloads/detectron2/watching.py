"""Notice a script that reads a detectron2 config and hands it to a stock trainer. This imports no detectron2."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from amptune.runtime.imports import when_imported
from amptune.runtime.patches import wrap
from amptune.workloads.takeover import Lookout, Taken, named_in_command

_LAZY_SECTIONS = ("model", "dataloader", "optimizer", "lr_multiplier", "train")
_CHANGE_TRAINING = ("__init__", "build_hooks", "train", "before_step", "after_step", "resume_or_load")


def watch(lookout: Lookout) -> None:
    when_imported("detectron2.config", partial(_watch_configs, lookout))
    when_imported("detectron2.engine", partial(_watch_trainers, lookout))


def _watch_configs(lookout: Lookout, config: Any) -> None:
    notes = lookout.notes

    def merge_from_file(stock: Callable[..., None], cfg: Any, cfg_filename: str, *args: Any, **kwargs: Any) -> None:
        if source := named_in_command(cfg_filename):
            notes.update(source=source, blank=cfg.clone())
        stock(cfg, cfg_filename, *args, **kwargs)

    def note_options(stock: Callable[..., Any], cfg: Any, *args: Any, **kwargs: Any) -> Any:
        options: Sequence[str] = next(iter((*args, *kwargs.values())))
        if options and list(options) == sys.argv[-len(options) :]:
            notes["options"] = tuple(options)
        return stock(cfg, *args, **kwargs)

    def load(stock: Callable[..., Any], filename: str, *args: Any, **kwargs: Any) -> Any:
        cfg = stock(filename, *args, **kwargs)
        if (source := named_in_command(filename)) and all(key in cfg for key in _LAZY_SECTIONS):
            notes.update(source=source, lazy=cfg)
        return cfg

    def instantiate(stock: Callable[..., Any], cfg: Any) -> Any:
        if lookout.taken is None and not lookout.recognising and "lazy" in notes and cfg is notes["lazy"].model:
            _stop_lazy(lookout)  # its trainer is known to be a stock one, so the model need not be built
        return stock(cfg)

    wrap(config.CfgNode, "merge_from_file", merge_from_file)
    wrap(config.CfgNode, "merge_from_list", note_options)
    for name, around in (("load", load), ("apply_overrides", note_options)):
        wrap(config.LazyConfig, name, around)
        setattr(config.LazyConfig, name, staticmethod(getattr(config.LazyConfig, name)))
    wrap(config, "instantiate", instantiate)


def _watch_trainers(lookout: Lookout, engine: Any) -> None:
    notes, default = lookout.notes, engine.DefaultTrainer

    def launch(
        main_func: Callable[..., Any],
        num_gpus_per_machine: int,
        num_machines: int = 1,
        machine_rank: int = 0,
        dist_url: str | None = None,
        args: Sequence[Any] = (),
        timeout: Any = None,
    ) -> None:
        notes.update(gpus=max(num_gpus_per_machine, 1) * num_machines, machines=num_machines)
        main_func(*args)

    def new(kind: Any, *args: Any, **kwargs: Any) -> Any:
        """A subclass need not call `DefaultTrainer.__init__`. One with a step of its own is an ordinary script."""
        given = (*args, *kwargs.values())
        if lookout.taken is None and "blank" in notes and len(given) == 1 and kind.run_step is default.run_step:
            own = [name for name in _CHANGE_TRAINING if getattr(kind, name) is not getattr(default, name)]
            untested = (f"what these methods of {kind.__name__} change: {', '.join(own)}",) * bool(own)
            half = given[0].SOLVER.AMP.ENABLED
            lookout.stop(Taken(cfg=given[0], half=half, trainer=kind, untested=untested, **_noted(lookout)))
        return object.__new__(kind)

    def simple(stock: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
        if lookout.taken is None and "lazy" in notes and type(trainer) in (engine.SimpleTrainer, engine.AMPTrainer):
            _stop_lazy(lookout)
        stock(trainer, *args, **kwargs)

    engine.launch = vars(sys.modules["detectron2.engine.launch"])["launch"] = launch
    engine.defaults.collect_env_info = str  # it would run compilers, to log their versions
    default.__new__ = staticmethod(new)
    wrap(engine.SimpleTrainer, "__init__", simple)


def _stop_lazy(lookout: Lookout) -> None:
    cfg = lookout.notes["lazy"]
    lookout.stop(Taken(cfg=cfg, half=cfg.train.amp.enabled, **_noted(lookout)))


def _noted(lookout: Lookout) -> dict[str, Any]:
    known = ("source", "blank", "options", "gpus", "machines")
    return {"kind": "detectron2", **{key: value for key, value in lookout.notes.items() if key in known}}
