"""What a trial is asked to do."""

import hashlib
import json

from amptune.spec import Settings
from amptune.study.records import Finding, Outcome, Record, Stage, TrialRecord

RAMP_SHARE = 0.4  # of a trial, at most, goes on the warm-up; the rest is spent at the peak rate


def ramp_steps(trial_steps: int) -> int:
    return int(trial_steps * RAMP_SHARE)


class Plan(Record):
    stage: Stage
    settings: Settings
    steps: int
    seed: int
    ranks: int = 1
    probe: bool = False  # compare ordinary and hard batches with their twins, before and after training
    cure: bool = True  # add regions for the precision faults that turn up
    sweep_seconds: float = 0.0
    memory_gb: float | None = None
    replays: tuple[str, ...] = ()  # digests of the guard's files that it probes

    @property
    def key(self) -> str:
        """Equal for equal plans, across machines and releases."""
        text = json.dumps(self.model_dump(mode="json", exclude_defaults=True), sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def ended(self, outcome: Outcome, *findings: Finding, steps: int = 0) -> TrialRecord:
        """The record of a trial that left none of its own."""
        return TrialRecord(
            stage=self.stage,
            settings=self.settings,
            seed=self.seed,
            ranks=self.ranks,
            outcome=outcome,
            findings=tuple(f.model_copy(update={"precision": self.settings.precision}) for f in findings),
            steps=steps,
            steps_run=steps,
        )
