"""Compress the user's warm-up, so that a short trial reaches the rate that the real run will."""

import warnings
from dataclasses import dataclass

from amptune.study.plan import ramp_steps
from amptune.trial.rig import Rig

LOOKAHEAD = 50_000  # steps of a schedule that are searched for its peak
PLATEAU = 500  # steps without a new peak that end the search, once the nominal rate is reached


@dataclass(frozen=True)
class Ramp:
    peaks: tuple[float, ...]  # a parameter group each
    shape: tuple[float, ...]  # the warm-up, as shares of the peak
    height: float = 1.0  # the peak, over the rate that the optimizer was given

    @classmethod
    def of(cls, rig: Rig) -> "Ramp":
        """Run the user's scheduler, on an optimizer that never steps, up to its peak."""
        optimizer = rig.optimizer()
        groups = optimizer.param_groups
        if rig.task.schedule is None:
            return cls((), ())
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch notices that the optimizer did not step
            nominal = max(float(g["lr"]) for g in groups)
            scheduler = rig.task.schedule(optimizer)
            rates, best, peaks = [], 0, tuple(float(g["lr"]) for g in groups)
            for step in range(LOOKAHEAD):
                rates.append(max(float(g["lr"]) for g in groups))
                if rates[-1] > rates[best] * (1 + 1e-9):
                    best, peaks = step, tuple(float(g["lr"]) for g in groups)
                if (step - best > PLATEAU and rates[best] > 0.999 * nominal) or rates[-1] < rates[best] / 2:
                    break
                try:
                    scheduler.step()
                except (TypeError, ValueError):  # it waits for a metric, or has run its length
                    break
        return cls(peaks, tuple(rate / rates[best] for rate in rates[:best]), rates[best] / nominal)

    def share(self, step: int, trial_steps: int) -> float:
        length = min(len(self.shape), ramp_steps(trial_steps))
        return self.shape[step * len(self.shape) // length] if step < length else 1.0
