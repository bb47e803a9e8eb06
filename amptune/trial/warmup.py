"""Compress the user's warm-up, so that a short trial reaches the rate that the real run will."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from amptune.study.plan import warmup_steps
from amptune.workloads.steps.live_task import LiveTask

LOOKAHEAD = 50_000  # steps of a schedule that are searched for its peak
PLATEAU = 500  # steps without a new peak that end the search, once the nominal rate is reached
GLANCE = 3  # steps that show whether an optimizer changes its own rate


@dataclass(frozen=True)
class Warmup:
    peaks: tuple[float, ...] = ()  # a parameter group each
    shape: tuple[float, ...] = ()  # the warm-up, as shares of the peak
    height: float = 1.0  # the peak, over the rate that the optimizer was given
    built_in: bool = False  # the optimizer warms itself up, as it steps

    @classmethod
    def of(cls, live: LiveTask) -> "Warmup":
        """Run the user's schedule up to its peak, on an optimizer that has no gradients to apply."""
        optimizer = live.optimizer()
        live.zero_grad()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch notices that the optimizer did not step
            if live.task.schedule is not None:
                nominal = _rate(optimizer)
                rates, peaks = _climb(optimizer, live.task.schedule(optimizer).step, nominal, PLATEAU)
            else:
                nominal = live.settings.lr
                rates, peaks = _climb(optimizer, optimizer.step, 0.0, GLANCE)
                if len(rates) == 1:
                    return cls()
        shape = tuple(rate / rates[-1] for rate in rates[:-1])
        return cls(peaks, shape, rates[-1] / nominal, built_in=live.task.schedule is None)

    def share(self, step: int, trial_steps: int) -> float:
        position = self._position(step, trial_steps)
        return self.shape[position] if position < len(self.shape) else 1.0

    def prepare(self, optimizer: Any, step: int, trial_steps: int) -> None:
        """Set the rate for `step`. Call it once a step, while there are no gradients."""
        if not self.built_in:
            for group, peak in zip(optimizer.param_groups, self.peaks):
                group["lr"] = peak * self.share(step, trial_steps)
        else:  # steps without gradients change no weight, and move its count on
            reached = self._position(step - 1, trial_steps) + 1 if step else 0
            for _ in range(self._position(step, trial_steps) - reached):
                optimizer.step()

    def _position(self, step: int, trial_steps: int) -> int:
        length = min(len(self.shape), warmup_steps(trial_steps))
        return step * len(self.shape) // length if step < length else len(self.shape)


def _rate(optimizer: Any) -> float:
    return max(float(group["lr"] or 0) for group in optimizer.param_groups)


def _climb(
    optimizer: Any, advance: Callable[[], object], nominal: float, patience: int
) -> tuple[list[float], tuple[float, ...]]:
    """The rate at each step up to and with its peak, and each group's rate there."""
    rates: list[float] = []
    peaks: tuple[float, ...] = ()
    best = 0
    for step in range(LOOKAHEAD):
        rates.append(_rate(optimizer))
        if step == 1 and nominal == 0 and rates[1] < rates[0]:  # it sets its own rate only as it steps
            rates[0] = rates[1]
        if not step or rates[-1] > rates[best] * (1 + 1e-9):
            best, peaks = step, tuple(float(group["lr"] or 0) for group in optimizer.param_groups)
        if (step - best > patience and rates[best] >= 0.999 * nominal) or rates[-1] < rates[best] / 2:
            break
        try:
            advance()
        except Exception:  # it waits for a metric or a closure, or has run its length
            break
    return rates[: best + 1], peaks
