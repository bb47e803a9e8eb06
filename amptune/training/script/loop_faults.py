"""Mistakes in how a loop uses its loss scaler or autocast. They show in the order of its calls, and need no replay."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim import Optimizer

from amptune.diagnosis.trace.sites import NOWHERE, Site, line_here
from amptune.runtime import compat
from amptune.runtime.monkeypatch import MonkeyPatches
from amptune.runtime.optimizers import weights_of
from amptune.study.records import Finding

CHECKED_UPDATES = 3  # for stale copies of the weights, since each check costs a host sync

_patches = MonkeyPatches("the lines that build a loss scaler, and that turn on anomaly detection, are known")


@dataclass
class _Use:
    scaler: Any
    steps: int = 0
    skipped: int = 0


class ScalerUse:
    """Told of each call of the script's enabled scalers. A method gives a finding where torch would raise."""

    def __init__(self) -> None:
        self.unscaled: set[int] = set()  # optimizers, since the last `update`
        self.anomaly_at = NOWHERE
        self._stepped: set[int] = set()
        self._step_at = self._update_at = NOWHERE
        self._built_at: WeakKeyDictionary[Any, Site] = WeakKeyDictionary()
        self._uses: WeakKeyDictionary[Optimizer, _Use] = WeakKeyDictionary()
        _patches.wrap(compat.SCALER, "__init__", self._build)
        _patches.wrap(torch, "set_anomaly_enabled", self._detect_anomalies)

    @property
    def has_updated(self) -> bool:
        return self._update_at is not NOWHERE

    def unscaling(self, optimizer: Optimizer) -> Finding | None:
        """The script itself calls `unscale_`."""
        is_repeat = id(optimizer) in self.unscaled
        self.unscaled.add(id(optimizer))
        if is_repeat and (id(optimizer) in self._stepped or self.has_updated):
            return self.missing_update()
        return None

    def stepping(self, scaler: Any, optimizer: Optimizer) -> Finding | None:
        if id(optimizer) in self._stepped:
            return self.missing_update()
        self._stepped.add(id(optimizer))
        self._step_at = line_here()
        weights = weights_of(optimizer)
        if all(weight.grad is None for weight in weights) and not getattr(optimizer, "_step_supports_amp_scaling", 0):
            message = "the scaler is given an optimizer that has no gradients, which torch refuses"
            return _finding("empty-step", self._step_at, message, "step only the optimizers whose loss had a backward")
        earlier = self._uses.setdefault(optimizer, _Use(scaler))
        if earlier.scaler is scaler:
            return None
        self._uses[optimizer] = _Use(scaler)
        if 2 * earlier.skipped <= earlier.steps:
            return None
        message = (
            f"a new scaler starts from its first scale again, and the one before it skipped {earlier.skipped} "
            f"of its {earlier.steps} updates in coming down from there"
        )
        return _finding("new-scaler", self._built_at.get(scaler, NOWHERE), message, "build the scaler only once")

    def stepped(self, optimizer: Optimizer, skipped: bool) -> None:
        self._uses[optimizer].steps += 1
        self._uses[optimizer].skipped += skipped

    def updating(self) -> None:
        self.unscaled, self._stepped, self._update_at = set(), set(), line_here()

    def missing_update(self) -> Finding:
        if not self.has_updated:
            message = "the scaler steps again with no `update()` since its last step, which torch refuses"
            return _finding(
                "missing-update", self._step_at, message, "call scaler.update() after scaler.step(optimizer)"
            )
        message = (
            "a step that is left out does not reach this `update()`, and torch then refuses the scaler's next call"
        )
        return _finding("missing-update", self._update_at, message, "call scaler.update() after such a step too")

    def _build(self, stock: Callable[..., None], scaler: Any, /, *args: Any, **kwargs: Any) -> None:
        stock(scaler, *args, **kwargs)
        self._built_at[scaler] = line_here()

    def _detect_anomalies(self, stock: Callable[..., None], enabled: bool, /, *args: Any, **kwargs: Any) -> None:
        stock(enabled, *args, **kwargs)
        if enabled and line_here() is not NOWHERE:
            self.anomaly_at = line_here()


class StaleCopies:
    """Autocast keeps its half copy of a weight until its outermost block ends, though an update has changed the weight.

    A weight of our own, which is changed with each update, shows whether that happens.
    """

    def __init__(self) -> None:
        self._block_at = NOWHERE
        self._weight: torch.Tensor | None = None
        self._updates = 0

    def entering(self) -> None:
        if not compat.autocast_depth() and self._updates <= CHECKED_UPDATES:
            self._block_at = line_here()

    def updating(self, optimizer: Optimizer) -> None:
        self._updates += 1
        if not compat.autocast_depth() or self._updates > CHECKED_UPDATES:
            self._weight = None
        elif self._weight is not None:
            self._weight.data += 1
        elif (own := optimizer.param_groups[0]["params"][0]).dtype == torch.float32:
            self._weight = torch.ones(1, 1, dtype=torch.float32, device=own.device, requires_grad=True)

    def finding(self) -> Finding | None:
        """Ask as a model is called."""
        if self._weight is None or self._weight.mm(self._weight).item() == self._weight.item() ** 2:
            return None
        message = (
            "this block stays open over the optimizer's steps, and autocast goes on with the half copies "
            "that it first made of the weights, so that no update reaches them"
        )
        advice = "put autocast around the forward pass alone, or give it cache_enabled=False"
        return _finding("stale-weights", self._block_at, message, advice)


def _finding(kind: str, site: Site, message: str, advice: str) -> Finding:
    return Finding(kind=kind, message=message, advice=advice, **site.describe())
