"""`amptune run`, inside each process of the user's real training."""

import json
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import nn
from torch.optim import Optimizer

from amptune.diagnosis.replay import compiling
from amptune.engines.engine import Engine
from amptune.engines.real import RealEngines
from amptune.errors import in_a_line
from amptune.formats.allowlist import Region
from amptune.formats.files import printable
from amptune.formats.modes import MODES
from amptune.real_run.batches import Batches
from amptune.real_run.orders import Orders
from amptune.real_run.ranks import own_rank
from amptune.runtime import regions
from amptune.runtime.hooks.attachment import Attachment, Overrides
from amptune.runtime.hooks.losses import Terms
from amptune.runtime.hooks.models import Models
from amptune.runtime.monkeypatch import MonkeyPatches
from amptune.runtime.state import RandomState
from amptune.trainers.adapters import adapt_trainers

if TYPE_CHECKING:
    from amptune.real_run.monitor import Monitor

WARN_AT_STEP = 100  # about a region that has not run, so that the user need not wait for the end

_patches = MonkeyPatches("the real run's compiled code is noticed")


class StopReplay(BaseException):
    """Ends a replay at its backward pass, past the script's own handlers."""


class RealRun(Attachment):
    """It keeps the regions in force, and tells a `Monitor` of each step."""

    current: "RealRun | None" = None

    def __init__(self, orders: Orders) -> None:
        fp32 = tuple(map(Region.parse, orders.fp32))
        super().__init__(Overrides(MODES[orders.precision], orders.own, fp32, **orders.done_inside))
        RealRun.current, self.orders, self.compiled = self, orders, False
        self.offered = list(map(Region.parse, orders.offered))
        # While this is set the script's statements are being run again, and it gets their loss.
        self.on_backward: Callable[[Any, Any, bool, Terms], None] | None = None
        self.random = RandomState.capture()  # after the latest backward pass, update or loaded batch
        self.batches = Batches(lambda: self.on_backward is not None, self.note_random, self._unless_it_fails)
        self._failures: set[str] = set()  # of our own, that have been told of
        self._monitor: Monitor | None = None
        self._has_new_optimizer, self._updates = False, 0
        self._reported: list[str] | None = None
        self.precision.entering, self.precision.failed = self._begin, self._failed
        self.engine = Engine(self.precision)
        self.engines = RealEngines(self, self.engine)
        self.engines.on_update = self.engine_updated
        adapt_trainers(self)
        _patches.wrap(torch, "compile", self._note_compiling)

    def note_random(self) -> None:
        self.random = RandomState.capture()

    def trained(self) -> list[torch.Tensor]:
        behind = {optimizer: self.engines.weights_behind(optimizer) for optimizer in self.built_rates}
        if not any(behind.values()):
            return super().trained()
        return [weight for weights in behind.values() for weight in weights or ()]

    def follow(self, optimizer: Optimizer) -> None:
        super().follow(optimizer)
        self._has_new_optimizer = True

    def start(self) -> Models:
        if self.models is None:
            self._has_new_optimizer = False
            on_a_gpu = any(weight.is_cuda for weight in super().start().parameters())
            if self.precision.as_written and not on_a_gpu:
                self.precision.follow_the_cpu()
            with self._unless_it_fails("putting in the regions that were learned"):
                self.add_regions(self.offered)
            self._compare_rate()
        elif self._has_new_optimizer and self.on_backward is None:
            self._has_new_optimizer = False
            if not set(map(id, self.trained())) <= set(map(id, self.models.parameters())):
                self._renew_models()
        assert self.models is not None
        return self.models

    def add_regions(self, wanted: Iterable[Region]) -> None:
        """Those that fit nothing now are kept for a model that the script may build later."""
        assert self.models is not None
        for region in list(wanted):
            if region not in (*self.offered, *self.overrides.fp32):
                self.offered.append(region)
            if region not in regions.applied(self.models) and regions.fits(self.models, region):
                regions.apply(self.models, [region])

    def calling(self, module: nn.Module, args: Any, kwargs: dict[str, Any], training: bool) -> None:
        if training and (monitor := self._begin()):
            monitor.calling([args, kwargs])

    def returned(self, output: Any) -> None:
        if self._monitor is not None and self.on_backward is None:
            self._monitor.returned(output)

    def call_failed(self, error: Exception) -> None:
        self._failed(error)

    def before_backward(self, terms: Terms, scaled: bool) -> None:
        if self.built_rates and (monitor := self._watching()):
            monitor.before_backward(terms, scaled)

    def after_backward(self) -> None:
        if self._reported != [] and self.models is not None:
            with self._unless_it_fails("saying which regions have run"):
                self._report()
        if self._monitor is not None:
            self._monitor.after_backward()
            self.note_random()

    def update(self, optimizer: Optimizer, step: Callable[[], Any]) -> Any:
        self._updates += 1
        if self._monitor is not None and not self._monitor.allows(optimizer):
            return None
        result = super().update(optimizer, step)
        self.note_random()
        return result

    def backward(self, stock: Callable[..., None], /, tensors: Any, *args: Any, **kwargs: Any) -> None:
        if self.on_backward is None or not self.at_top():
            return super().backward(stock, tensors, *args, **kwargs)
        self.precision.release()
        terms, scaled = self.losses.take(tensors if isinstance(tensors, torch.Tensor) else tensors[0])
        with self._deeper():
            self.on_backward(tensors, args[0] if args else kwargs.get("grad_tensors"), scaled, terms)
        raise StopReplay

    def engine_updated(self, skipped: bool, scale: float, is_near_the_end: bool) -> None:
        if self._monitor is not None:
            self._monitor.engine_updated(skipped, scale, is_near_the_end)

    def _begin(self) -> "Monitor | None":
        if self.on_backward is not None or not (self.at_top() and self.built_rates and torch.is_grad_enabled()):
            return None
        if monitor := self._watching():
            monitor.begin()
        return monitor

    def _failed(self, error: BaseException) -> None:
        if self._monitor is not None and self.on_backward is None and self.at_top():
            self._monitor.failed(error)

    def _watching(self) -> "Monitor | None":
        self.start()
        if self._monitor is None and self.orders.on_fault != "off" and "beginning to watch" not in self._failures:
            with self._unless_it_fails("beginning to watch"):
                from amptune.real_run.monitor import Monitor  # a process that never trains is spared its imports

                self._monitor = Monitor(self)
        return self._monitor

    def _renew_models(self) -> None:
        """The earlier ones are let go of first, so that those which the script has dropped are freed."""
        assert self.models is not None
        places, self.models = self.models.places(), Models(None, {})
        if self._monitor is not None:
            self._monitor.forget_models()
        with self._unless_it_fails("following a later model"):
            self.models = self.registry.renew(places, self.trained())
            self.add_regions((*self.overrides.fp32, *self.offered))

    @contextmanager
    def _unless_it_fails(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if what not in self._failures:
                self._failures.add(what)
                say(f"{what} has failed, which is no fault of your code, and training goes on: {in_a_line(error)}")

    def _compare_rate(self) -> None:
        tested, now = self.orders.tested_rate, self.built_rate()
        if tested and not math.isclose(tested, now) and not own_rank():
            say(f"the script now builds its optimizer with a rate of {now:.3g}, and the study tested {tested:.3g}")

    def _report(self) -> None:
        """Tell the command which regions have yet to run. Compiled code does not say when one does."""
        idle = [str(region) for region in self.overrides.fp32 if region not in regions.fired() and not self.compiled]
        if idle != self._reported and self.orders.reports and Path(self.orders.reports).is_dir():
            self._reported = idle
            told = json.dumps({"idle": idle, "compiled": self.compiled})
            Path(self.orders.reports, f"{os.getpid()}.json").write_text(told)
        if idle and self._updates == WARN_AT_STEP:
            say(f"in {self._updates} steps these fp32 regions have not run: {', '.join(idle)}")

    def _note_compiling(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # DeepSpeed compiles functions as it is imported, and that must not keep its runs from being looked at.
        self.compiled |= "deepspeed" not in sys.modules or compiling.is_for_the_script(args, kwargs)
        return stock(*args, **kwargs)


def refuse(why: str) -> NoReturn:
    """End the run, whatever the script catches."""
    raise SystemExit(f"amptune: {why}. Without `amptune run` it trains unwatched")


def say(text: str) -> None:
    print(printable(f"amptune: {text}"), file=sys.stderr, flush=True)
