"""Probe a set of steps, decide which disagreements are faults, and have those cured."""

from collections.abc import Sequence

from amptune.diagnosis.cure import Curer, Witness
from amptune.diagnosis.twin import FLOOR_DRAWS, Judge, Reading
from amptune.trial.rig import Step, Weights

VOTES = 2  # steps that must disagree silently
HUNCH_JUMP = 0.15  # an operator less wrong than this is no lead, where the floor or a tie could explain the error
MAX_HUNCHES = 2
MAX_ROUNDS = 6


class TwinFails(Exception):
    """fp32 fails on this step too, so precision is not the cause."""

    def __init__(self, step: Step) -> None:
        self.step = step


class Uncured(Exception):
    """A precision fault stands; the curer has the findings."""


class Survey:
    def __init__(self, judge: Judge, curer: Curer, cure: bool) -> None:
        self.judge, self.curer, self.cure = judge, curer, cure
        self._first: tuple[Weights, tuple[object, ...], list[Reading]] | None = None
        self._hunches = 0

    def clear(self, steps: Sequence[Step], silent: bool = True) -> list[Reading]:
        """Return once every step agrees with its twin, adding regions if it takes that."""
        for step in steps:
            if not self.judge.twin(step).ok:
                raise TwinFails(step)
        for _ in range(MAX_ROUNDS):
            readings = self._read(steps, silent)
            failures = self._failures(readings)
            if failures and not self.curer.cure(failures, search=self.cure):
                raise Uncured
            if not failures and not self._follow_hunch(readings):
                if silent and steps and (self._first is None or self._first[0] is steps[0].weights):
                    self._first = steps[0].weights, self.curer.added, readings
                return readings
        self.curer.cure(self._failures(self._read(steps, silent)) or failures, search=False)
        raise Uncured

    def latest(self, weights: Weights) -> list[Reading] | None:
        """The first survey's readings, if they were of `weights` and the allowlist has not changed since."""
        if self._first is not None and self._first[:2] == (weights, self.curer.added):
            return self._first[2]
        return None

    def _read(self, steps: Sequence[Step], silent: bool) -> list[Reading]:
        """Read every step, since one region can hide a second fault that the user should hear of."""
        readings: list[Reading] = []
        for step in steps:
            readings.append(self.judge.read(step, silent and not any(r.hard for r in readings)))
        return readings

    def _follow_hunch(self, readings: list[Reading]) -> bool:
        murky = [r for r in readings if r.silent is not None and r.located and not r.clear and r.jump > HUNCH_JUMP]
        if len(murky) < VOTES or self._hunches >= MAX_HUNCHES or not self.cure:
            return False
        self._hunches += 1
        return self.curer.follow_hunch(murky[:VOTES])

    def _failures(self, readings: list[Reading]) -> list[tuple[Witness, Reading]]:
        distinct = {frozenset((f.site.code, f.site.line) for f in r.hard): r for r in readings if r.hard}
        if distinct:
            return [(Witness(r.step), r) for r in distinct.values()]
        clear = sorted((r for r in readings if r.silent is not None and r.clear), key=lambda r: not r.located)
        if len(clear) == 1 and clear[0].located:
            # A fault may need one rare batch. It then shows again at nearby weights, as an accident does not.
            again = self.judge.read(self.judge.replayer.disturbed(clear[0].step, seed=FLOOR_DRAWS))
            clear += [again] if again.silent is not None and again.clear else []
        return [(Witness(r.step, silent=True), r) for r in clear[:VOTES]] if len(clear) >= VOTES else []
