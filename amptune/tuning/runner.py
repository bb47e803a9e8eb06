"""Runs plans and keeps their records. A plan that has been run is never run again: that is how a search resumes."""

import itertools
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

from amptune.errors import AmptuneError
from amptune.launch.supervisor import OutOfTime, Supervisor
from amptune.spec import Spec
from amptune.study.folder import StudyFolder
from amptune.study.ownership import clear_job
from amptune.study.plan import Plan
from amptune.study.reads import Reads
from amptune.study.records import Facts, Finding, TrialRecord
from amptune.tuning.journal import Journal
from amptune.tuning.learning import Learning
from amptune.tuning.plans import Plans
from amptune.tuning.progress import Progress
from amptune.tuning.space import SearchSpace
from amptune.worker.jobs import Job

MAX_RESTARTS = 6


class OutOfTrials(Exception):
    """`budget.trials` is spent."""


class Runner:
    def __init__(
        self,
        spec: Spec,
        facts: Facts,
        folder: StudyFolder,
        supervisor: Supervisor,
        progress: Progress,
        reads: Reads,
        jobs: int = 1,
        replays: dict[str, str] | None = None,
    ) -> None:
        self.spec, self.facts, self.folder, self.supervisor, self.progress = (spec, facts, folder, supervisor, progress)
        self.reads, self.jobs = reads, jobs
        self.replays = replays or {}  # digest -> path
        self.space = SearchSpace(spec.space, facts)
        self.plans = Plans(spec, spec.budget.steps, tuple(sorted(self.replays)))
        self.stored = {record.key: record for record in folder.trials()}
        self.records: list[TrialRecord] = []  # those that this search has asked for, in order
        self.learning = Learning(facts.base, self.records)
        self._asked: dict[str, Plan] = {}
        self.journal = Journal(folder.journal_file, spec.name, self.space, spec.seed)
        self.review: Callable[[Plan, TrialRecord], TrialRecord] = lambda plan, record: record

    @property
    def trials_left(self) -> int:
        return self.spec.budget.trials - len(self.where(lambda plan: plan.budgeted))

    def where(self, wanted: Callable[[Plan], object]) -> list[TrialRecord]:
        """The records so far whose plans are `wanted`."""
        return [record for record in self.records if wanted(self._asked[record.key])]

    def run(self, plan: Plan) -> TrialRecord:
        return self.run_all([plan])[0]

    def run_all(self, plans: Sequence[Plan]) -> list[TrialRecord]:
        """Side by side, as far as `jobs` allows."""
        new = {plan.key: plan for plan in plans if plan.key not in self._asked}
        if sum(plan.budgeted for plan in new.values()) > self.trials_left:
            raise OutOfTrials
        taken = {record.number for record in self.stored.values()}
        numbers = (number for number in itertools.count() if number not in taken)
        fresh = {key: (plan, next(numbers)) for key, plan in new.items() if key not in self.stored}
        try:
            self._execute_all(list(fresh.values()))
        finally:
            for record in (self.stored[key] for key in new if key in self.stored):
                if record.key not in fresh:  # an earlier release may have asked less of it
                    self.stored[record.key] = record = self.review(new[record.key], record)
                self.records.append(record)
                self._asked[record.key] = new[record.key]
                self.journal.add(record, self.folder.steps(record.number), new[record.key].candidate)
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
        clear_job(folder)  # what an interrupted trial left
        self.progress.started(number, plan)
        try:
            record = self._train(plan, number)
        finally:
            self.progress.stopped(number)
        update = {"number": number, "key": plan.key, "seconds": round(time.monotonic() - began, 3)}
        record = self.review(plan, record.model_copy(update=update))
        self.reads.add(folder)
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
                **{name: getattr(together, name) for name in ("ranks", "steps", "samples_per_second", "waiting_share")},
                "outcome": alone.outcome if together.stable else together.outcome,
                "killed": alone.killed or together.killed,
                "findings": (*together.findings, *alone.findings),
                "steps_run": alone.steps_run + together.steps_run,
            }
        )

    def _job(self, plan: Plan, number: int) -> TrialRecord:
        replays = tuple(self.replays[digest] for digest in plan.replays)
        job = Job(kind="trial", spec=self.spec, facts=self.facts, plan=plan, ranks=plan.ranks, replays=replays)
        folder = self.folder.trial_folder(number)
        earlier: list[TrialRecord] = []
        while True:
            reply = self.supervisor.run(job, folder, lambda: self.progress.polled(number, folder))
            if reply.record is None:
                raise AmptuneError(reply.error)
            if not reply.again:
                return _after(earlier, reply.record)
            earlier.append(reply.record)
            if len(earlier) > MAX_RESTARTS:
                message = f"new precision faults still turned up after {MAX_RESTARTS} cures"
                return _after(
                    earlier,
                    plan.ended("diverged", Finding(kind="overflow", message=message, advice="use bf16 or fp32")),
                )
            again = plan.model_copy(update={"settings": reply.record.settings})
            job = job.model_copy(update={"plan": again, "attempt": job.attempt + 1})


def _after(earlier: list[TrialRecord], last: TrialRecord) -> TrialRecord:
    """One record for the runs of a script that had to be started again after each cure."""
    if not earlier:
        return last
    cured = (finding for record in earlier for finding in record.findings if finding.cured_by)
    return last.model_copy(
        update={
            "findings": (*last.findings, *cured) if last.cause else (*cured, *last.findings),
            "added": tuple(region for record in (*earlier, last) for region in record.added),
            "steps_run": sum(record.steps_run for record in (*earlier, last)),
            "base_half_share": earlier[0].base_half_share or last.base_half_share,
        }
    )
