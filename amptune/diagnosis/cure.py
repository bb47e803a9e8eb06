"""Search for the allowlist by replaying the steps that failed, at one step a candidate."""

from collections.abc import Sequence
from dataclasses import dataclass

from amptune.diagnosis import candidates
from amptune.diagnosis.faults import Fault
from amptune.diagnosis.headroom import Ceiling
from amptune.diagnosis.minimise import minimise
from amptune.diagnosis.twin import Judge, Reading
from amptune.errors import AmptuneError
from amptune.formats.allowlist import Region
from amptune.precision import regions as fp32_regions
from amptune.study.records import Finding
from amptune.trial.rig import Step

MAX_REGIONS = 40
MAX_DEAD_ENDS = 3  # a cure: regions that moved a fault on, only for it to prove incurable there
MINIMISER_BUDGET = 60
SMALL_REGION = 0.75  # the half share that a region on a hunch must leave
HUNCH_GAIN = 4.0  # and the factor by which it must cut the error
HUNCH_CANDIDATES = 3
MAX_FINDINGS = 12

Regions = tuple[Region, ...]


@dataclass(frozen=True, eq=False)
class Witness:
    """A step that has failed, and that every later allowlist must pass."""

    step: Step
    silent: bool = False
    ceiling: Ceiling | None = None
    hunch: bool = False  # its error is within the floor, so only a region that removes it proves a fault


class Curer:
    def __init__(self, judge: Judge) -> None:
        self.judge = judge
        self.rig = judge.replayer.rig
        self.added: Regions = ()
        self.flaky = False
        self._witnesses: list[Witness] = []
        self._readings: dict[tuple[frozenset[Region], Witness], Reading] = {}
        self._seen: dict[object, tuple[Fault, Step, Region | None]] = {}
        self._dead_ends = 0
        self._unsolved: Fault | None = None

    def cure(self, failures: Sequence[tuple[Witness, Reading]], search: bool = True) -> bool:
        """Extend `added` until these steps, read with it in force, and all earlier ones pass."""
        for witness, reading in failures:
            self._witnesses.append(witness)
            self._readings[frozenset(self.added), witness] = reading
            self._note(witness, reading)
        self._dead_ends = 0
        self._unsolved = _faults(*failures[0])[0] if failures else next(iter(self._seen.values()))[0]
        found = self._extend(self.added) if search else None
        if found is not None:
            self._unsolved = None
            self.added = self._minimised(found)
        self._put_in_force(self.added)
        return found is not None

    def try_cure(self, witness: Witness) -> bool:
        """Cure what is only a risk so far. If no region does, forget it."""
        reading = self._read(self.added, witness)
        known = dict(self._seen), list(self._witnesses)
        if _faults(witness, reading) and self.cure([(witness, reading)]):
            return True
        (self._seen, self._witnesses), self._unsolved = known, None
        return False

    def follow_hunch(self, readings: Sequence[Reading]) -> bool:
        """Where the floor is so high that it could hide a fault, see whether one small region removes the error."""
        first = readings[0]
        assert first.silent is not None
        witnesses = [Witness(reading.step, silent=True, hunch=True) for reading in readings]
        for region in candidates.propose(first.silent, first, SMALL_REGION)[:HUNCH_CANDIDATES]:
            trial = (*self.added, region)
            pairs = zip(witnesses, readings)
            if all(self._passes(trial, w) and HUNCH_GAIN * self._read(trial, w).gap < r.gap for w, r in pairs):
                self._put_in_force(self.added)
                return self.cure(list(zip(witnesses, readings)))
        self._put_in_force(self.added)
        return False

    def findings(self) -> list[Finding]:
        """Each place at fault, with the region that cures it. An incurable fault comes first."""
        found = []
        for fault, step, behind in self._seen.values():
            if fault.kind == "refused-operator" and behind is not None and behind not in self.added:
                continue  # the side effect of a region that was too narrow, and is gone
            holding = (r for site in fault.suspects for r in self.added if candidates.covers(r, site))
            region = next(holding, self.added[0] if self.added else None)
            if self._unsolved is not None:
                region = None
                advice = (
                    "no fp32 region that leaves half the work in half precision cures this: "
                    "rewrite the line, or move it into a small function, or use "
                    + ("bf16" if self.rig.mode.name == "fp16" else "fp32" if self.rig.mode.autocast else "fp16 or bf16")
                )
            else:
                advice = f"cured by keeping {region} in fp32"
            message = fault.message + ("" if step.training else " (in evaluation mode)")
            finding = fault.finding(message=message, advice=advice, cured_by=region, step=step.number)
            found.append((fault is not self._unsolved, finding))
        return [finding for _, finding in sorted(found, key=lambda pair: pair[0])][:MAX_FINDINGS]

    def warning(self) -> Finding | None:
        message = "a step passed and then failed with the same allowlist, so the list was not shortened"
        return (
            Finding(kind="flaky", severity="warning", message=message, advice="seed all randomness")
            if self.flaky
            else None
        )

    def _put_in_force(self, regions: Regions) -> None:
        fp32_regions.remove(self.rig.model)
        fp32_regions.apply(self.rig.model, (*self.rig.settings.fp32, *regions))

    def _read(self, regions: Regions, witness: Witness) -> Reading:
        key = frozenset(regions), witness
        if key not in self._readings:
            self._put_in_force(regions)
            self._readings[key] = self.judge.read(witness.step, witness.silent, witness.ceiling)
        return self._readings[key]

    def _passes(self, regions: Regions, witness: Witness) -> bool:
        return not _faults(witness, self._read(regions, witness))

    def _note(self, witness: Witness, reading: Reading, behind: Region | None = None) -> None:
        for fault in _faults(witness, reading):
            self._seen.setdefault((fault.site.code, fault.site.line), (fault, witness.step, behind))

    def _extend(self, regions: Regions) -> Regions | None:
        """Depth first: one fix uncovers the next fault."""
        witness = next((w for w in reversed(self._witnesses) if not self._passes(regions, w)), None)
        if witness is None:
            return regions
        reading = self._read(regions, witness)
        fault = _faults(witness, reading)[0]
        options = [r for r in candidates.propose(fault, reading) if r not in regions]
        for region in options if len(regions) < MAX_REGIONS else ():
            wider = candidates.fold(regions, region, self.rig.model, reading)
            try:
                after = _faults(witness, self._read(wider, witness))
            except AmptuneError:  # a closure that no longer exists
                continue
            if after and not _progress(fault, after[0]):
                continue
            if (found := self._extend(wider)) is not None:
                for other in self._witnesses:  # the region may have uncovered a fault in any of them
                    if uncovered := self._readings.get((frozenset(wider), other)):
                        self._note(other, uncovered, behind=region)
                return found
            self._dead_ends += 1
            if self._dead_ends > MAX_DEAD_ENDS:
                break
        return None

    def _minimised(self, regions: Regions) -> Regions:
        if len(regions) < 2:
            return regions
        tried: set[Regions] = {regions}

        def passes(subset: Regions) -> bool:
            if subset in tried:  # the minimiser is asking again, to catch a flaky step
                self._readings = {k: v for k, v in self._readings.items() if k[0] != frozenset(subset)}
            tried.add(subset)
            return bool(subset) and all(self._passes(subset, w) for w in reversed(self._witnesses))

        outcome = minimise(regions, passes, MINIMISER_BUDGET)
        self.flaky |= outcome.flaky
        return outcome.kept


def _faults(witness: Witness, reading: Reading) -> list[Fault]:
    if reading.hard:
        return reading.hard
    return [reading.silent] if reading.silent and (reading.clear or witness.hunch) else []


def _progress(before: Fault, after: Fault) -> bool:
    if before.error is not None and after.error is not None and after.error < before.error / 2:
        return True
    if before.error is not None and after.error is None and after.kind != "refused-operator":
        return False  # a silent fault has turned into a loud one
    return (before.site, before.operator, before.kind) != (after.site, after.operator, after.kind)
