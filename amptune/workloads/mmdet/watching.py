"""Notice a script that hands an mmengine config to a Runner. Importing this loads no mmengine."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

from amptune.errors import AmptuneError
from amptune.runtime.imports import when_imported
from amptune.runtime.patches import wrap
from amptune.workloads.takeover import Lookout, Taken, named_in_command


def watch(lookout: Lookout) -> None:
    def add_argument(stock: Callable[..., Any], parser: Any, /, *args: Any, **kwargs: Any) -> Any:
        action = stock(parser, *args, **kwargs)
        if "--resume" in action.option_strings:  # a flag in some libraries, and a path in others
            lookout.notes["resume_takes_path"] = action.nargs != 0
        return action

    wrap(argparse.ArgumentParser, "add_argument", add_argument)
    when_imported("mmengine.runner", partial(_watch_runner, lookout))


def _watch_runner(lookout: Lookout, module: Any) -> None:
    stock = module.Runner.from_cfg.__func__

    def from_cfg(runner: Any, cfg: Any) -> Any:
        from amptune.workloads.mmdet import config

        source = named_in_command(getattr(cfg, "filename", None))
        if lookout.taken is not None or source is None:
            return stock(runner, cfg)
        try:
            half = config.defaults(cfg, 1, None)["precision"] != "fp32"
        except AmptuneError:  # several optimizers, for example, which an ordinary script may have
            return stock(runner, cfg)
        kind = "mmdet" if config.library(cfg) == "mmdet" else "mmengine"
        untested = (f"what {runner.__name__} changes in mmengine's Runner",) * (runner is not module.Runner)
        takes_path = lookout.notes.get("resume_takes_path", True)
        lookout.stop(Taken(kind, source, cfg, half, resume_takes_path=takes_path, untested=untested))

    module.Runner.from_cfg = classmethod(from_cfg)
