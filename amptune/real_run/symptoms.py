"""Read a real run's step after its backward pass, by the rules of `bad_step` and with one host sync."""

import math
import statistics
from dataclasses import dataclass

import torch
from torch import nn

from amptune.judge import limits
from amptune.runtime import bad_step
from amptune.runtime.bad_step import Symptom
from amptune.runtime.hooks.losses import Terms
from amptune.runtime.state import FiniteBuffers

FIRST_STEPS = 20  # whose losses give the level that later ones are measured against


@dataclass(frozen=True)
class Losses:
    """What the run's own losses have been."""

    first: float  # typical of its first steps
    last: float  # of the latest good step

    def exploded(self, now: float) -> bool:
        """One odd batch is no explosion, so the step before must have been high too."""
        return now > limits.EXPLODED * self.first > 0 and self.last > limits.RISEN * self.first


class Symptoms:
    def __init__(self, model: nn.Module) -> None:
        self.buffers, self._parameters = FiniteBuffers(model), dict(model.named_parameters())
        self.loss = math.nan  # of the latest step
        self.scale: float | None = None
        self.highest_scale = 0.0
        self.overflows = False  # the gradients, whether or not a scaler is there to skip them
        self._skips, self._zeros = bad_step.Skips(), bad_step.Zeros()
        self._overflowed_at: float | None = None  # the scale, if no update has been made since
        self._first: list[float] = []
        self._last = 0.0
        self._collapse: Symptom | None = None  # that an engine's update has shown

    @property
    def losses(self) -> Losses:
        return Losses(statistics.median(self._first or [0.0]), self._last)

    def read(self, terms: Terms, scale: torch.Tensor | float | None) -> Symptom | None:
        """`scale` is None if there is no loss scaler."""
        gradients = [weight.grad.detach() for weight in self._parameters.values() if weight.grad is not None]
        norm = bad_step.total_norm(gradients)
        vitals = bad_step.read_vitals([terms], self.buffers.now(), norm, 1.0 if scale is None else scale)
        self.loss, self.scale = sum(vitals.losses[0].values()), None if scale is None else vitals.scale
        self.highest_scale, self.overflows = (
            max(self.highest_scale, vitals.scale),
            not math.isfinite(vitals.gradient_norm),
        )
        if symptom := bad_step.bad_term(vitals.losses[0]) or bad_step.bad_buffer(vitals):
            return symptom
        self._last = sum(map(abs, vitals.losses[0].values()))
        if len(self._first) < FIRST_STEPS:
            self._first.append(self._last)
        if self.overflows and (symptom := self._overflow()):
            return symptom
        if self._collapse is not None:
            symptom, self._collapse = self._collapse, None
            return symptom
        dead = self._zeros.observe(vitals.losses[0])
        return dead[0] if dead else None

    def updated(self) -> None:
        self._overflowed_at = None
        self._skips.observe(False, self.scale or 1.0)

    def engine_updated(self, skipped: bool, scale: float, is_near_the_end: bool) -> None:
        """DeepSpeed keeps its gradients to itself, and tells only afterwards whether they overflowed."""
        self._collapse = self._skips.observe(skipped, scale)
        if skipped and is_near_the_end:
            self._collapse = Symptom("scale", f"the loss scale has collapsed to {scale:.3g}, near DeepSpeed's minimum")
        if self._collapse is not None:
            self._skips = bad_step.Skips()

    def _overflow(self) -> Symptom | None:
        if self.scale is None or self.scale == self._overflowed_at:  # the gradients are still being added up
            return None
        self._overflowed_at = self.scale
        collapse = self._skips.observe(True, self.scale)
        if collapse is not None:
            self._skips = bad_step.Skips()  # the scale may yet find its level
        return collapse
