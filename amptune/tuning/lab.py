"""Runs plans and keeps their records. A plan that has been run is never run again: that is how a search resumes."""

import itertools
import shutil
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

from amptune.errors import AmptuneError
from amptune.spec import Settings, Spec
from amptune.study.folder import StudyFolder
from amptune.study.plan import Plan
from amptune.study.records import Facts, Finding, Stage, TrialRecord
from amptune.tuning.journal import Journal
from amptune.tuning.progress import Progress
from amptune.tuning.space import SearchSpace
from amptune.tuning.supervisor import OutOfTime, Supervisor
from amptune.worker.jobs import Job

BUDGETED: tuple[Stage, ...] = ("repair", "search")  # the stages that `budget.trials` counts


class OutOfTrials(Exception):
    """`budget.trials` is spent."""


class Lab:
    def __init__(
        self,
        spec: Spec,
        facts: Facts,
        folder: StudyFolder,
        supervisor: Supervisor,
        progress: Progress,
        jobs: int = 1,
        replays: dict[str, str] | None = None,
    ) -> None:
        self.spec, self.facts, self.folder, self.supervisor, self.progress = (spec, facts, folder, supervisor, progress)
        self.jobs = jobs
        self.replays = replays or {}  # digest -> path
        self.space = SearchSpace(spec.space, facts)
        self.steps = spec.budget.steps  # longer if only a slower ramp was fair to the base rate
        self.stored = {record.key: record for record in folder.trials()}
        self.records: list[TrialRecord] = []  # those that this search has asked for, in order
        self.journal = Journal(folder.journal_file, spec.name, self.space, spec.seed)
        self.review: Callable[[TrialRecord], TrialRecord] = lambda record: record

    @property
    def trials_left(self) -> int:
        return self.spec.budget.trials - sum(record.stage in BUDGETED for record in self.records)

    def plan(self, stage: Stage, settings: Settings, **changes: Any) -> Plan:
        fields: dict[str, Any] = {"steps": self.steps, "seed": self.spec.seed}
        if stage in ("control", "repair"):  # the reference: true fp32, whatever memory that takes
            settings = settings.but(precision="fp32", fp32=())
        elif stage != "margin":
            fields.update(ranks=settings.gpus, memory_gb=self.spec.budget.memory_gb)
        if changes.get("probe"):
            fields["replays"] = tuple(sorted(self.replays))
        return Plan(stage=stage, settings=settings, **{**fields, **changes})

    def run(self, stage: Stage, settings: Settings, **changes: Any) -> TrialRecord:
        return self.run_all([self.plan(stage, settings, **changes)])[0]

    def run_all(self, plans: Sequence[Plan]) -> list[TrialRecord]:
        """Side by side, as far as `jobs` allows."""
        asked = {record.key for record in self.records}
        new = {plan.key: plan for plan in plans if plan.key not in asked}
        if sum(plan.stage in BUDGETED for plan in new.values()) > self.trials_left:
            raise OutOfTrials
        taken = {record.number for record in self.stored.values()}
        numbers = (number for number in itertools.count() if number not in taken)
        fresh = {key: (plan, next(numbers)) for key, plan in new.items() if key not in self.stored}
        try:
            self._execute_all(list(fresh.values()))
        finally:
            for record in (self.stored[key] for key in new if key in self.stored):
                self.records.append(record)
                self.journal.add(record, self.folder.steps(record.number))
                if record.key not in fresh:
                    self.progress.finished(record, resumed=True)
        return [self.stored[plan.key] for plan in plans]

    def _execute_all(self, work: list[tuple[Plan, int]]) -> None:
        with ThreadPoolExecutor(self.jobs) as pool:
            try:
                for future in as_completed([pool.submit(self._execute, *item) for item in work]):
                    future.result()
            except BaseException as error:
                if not isinstance(error, OutOfTime):  # the others meet the deadline themselves
                    self.supervisor.stopping.set()
                raise

    def _execute(self, plan: Plan, number: int) -> None:
        began, folder = time.monotonic(), self.folder.trial_folder(number)
        shutil.rmtree(folder, ignore_errors=True)  # what an interrupted trial left
        self.progress.started(number, plan)
        try:
            record = self._train(plan, number)
        finally:
            self.progress.stopped(number)
        update = {"number": number, "key": plan.key, "seconds": round(time.monotonic() - began, 3)}
        record = self.review(record.model_copy(update=update))
        self.folder.save_trial(record)
        self.stored[plan.key] = record
        self.progress.finished(record, resumed=False)

    def _train(self, plan: Plan, number: int) -> TrialRecord:
        """Several GPUs take two jobs: one process, which can replay and explain, and then the real ranks."""
        if plan.ranks > (most := self.facts.machine.max_ranks):
            message = f"{plan.ranks} GPUs were not tested: this machine runs at most {most} ranks"
            advice = "run where there are as many, or on Slurm"
            return plan.ended("untested", Finding(kind="untested", message=message, advice=advice))
        alone = self._job(plan.model_copy(update={"ranks": 1}), number)
        foreseen = alone.outcome == "rank-fault" and alone.samples_swept  # real ranks may add the rank and step
        if plan.ranks == 1 or not (alone.stable or foreseen):
            return alone
        plain = {"settings": alone.settings, "probe": False, "sweep_seconds": 0.0, "replays": ()}
        together = self._job(plan.model_copy(update=plain), number)
        return alone.model_copy(
            update={
                **{name: getattr(together, name) for name in ("ranks", "steps", "samples_per_second")},
                "outcome": alone.outcome if together.stable else together.outcome,
                "findings": (*together.findings, *alone.findings),
                "steps_run": alone.steps_run + together.steps_run,
            }
        )

    def _job(self, plan: Plan, number: int) -> TrialRecord:
        replays = tuple(self.replays[digest] for digest in plan.replays)
        job = Job(kind="trial", spec=self.spec, facts=self.facts, plan=plan, ranks=plan.ranks, replays=replays)
        folder = self.folder.trial_folder(number)
        reply = self.supervisor.run(job, folder, lambda: self.progress.polled(number, folder))
        if reply.record is None:
            raise AmptuneError(reply.error)
        return reply.record
