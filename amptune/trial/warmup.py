"""Compress the user's warm-up, so that a short trial reaches the rate that the real run will."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from amptune.errors import AmptuneError
from amptune.study.plan import warmup_steps
from amptune.trial.explain import raised
from amptune.workloads import schedule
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
    untested: str | None = None  # why the optimizer could not be asked about that

    @classmethod
    def of(cls, live: LiveTask) -> "Warmup":
        """Run the user's schedule up to its peak, on an optimizer that has no gradients to apply."""
        optimizer = live.optimizer()
        live.zero_grad()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch notices that the optimizer did not step
            if live.task.schedule is not None:
                nominal = _rate(optimizer)
                advance = schedule.stepper(live.task.schedule(optimizer))
                rates, peaks, error = _climb(optimizer, advance, nominal, PLATEAU)
                if error is not None:
                    raise AmptuneError(
                        f"Task.schedule cannot be followed to its peak: with the rate at {rates[-1]:.3g}, its step() "
                        f"raises {raised(error)}; {schedule.ADVICE}"
                    ) from error
                if not rates[-1] > 0:
                    raise AmptuneError(f"Task.schedule keeps the rate at {rates[-1]:g} for {LOOKAHEAD} steps")
            else:
                nominal = live.settings.lr
                rates, peaks, error = _climb(optimizer, optimizer.step, 0.0, GLANCE)
                if error is not None:
                    why = f"without gradients its step() raises {raised(error)}"
                    return cls(untested=f"any warm-up inside the optimizer, since {why}")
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
) -> tuple[list[float], tuple[float, ...], Exception | None]:
    """The rate at each step up to and with its peak, each group's rate there, and any error that hid the peak."""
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
        except Exception as error:
            # A schedule may raise once it has run its length: after it has fallen, or has held the full rate.
            past_peak = step > best and (rates[-1] < rates[best] or rates[best] >= 0.999 * nominal)
            return rates[: best + 1], peaks, None if past_peak else error
    return rates[: best + 1], peaks, None
