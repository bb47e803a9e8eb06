"""Why did a training stop? Tell a precision fault from a rate that is too high, and from the workload's own fault."""

from collections.abc import Callable
from dataclasses import replace

from amptune.diagnosis import causes
from amptune.diagnosis.survey import Survey, TwinFails
from amptune.errors import AmptuneError
from amptune.study.records import Finding, Outcome
from amptune.trial.data import Draw, SampleError
from amptune.trial.footprint import is_out_of_memory
from amptune.trial.health import Alarm
from amptune.trial.loop import Training
from amptune.trial.rig import FP32, Step


class Ended(Exception):
    """The trial has its verdict."""

    def __init__(self, outcome: Outcome, *findings: Finding) -> None:
        self.outcome, self.findings = outcome, findings


class Inquest:
    def __init__(self, survey: Survey, start: Step) -> None:
        self.survey, self.start = survey, start
        self.replayer = survey.judge.replayer

    def explain(self, alarm: Alarm, training: Training, provisionally: Callable[[Finding | None], None]) -> None:
        """Return if a region cured the alarm's cause; otherwise end the trial with it.

        A replay may kill the process, so `provisionally` first gets the verdict that would stand then.
        """
        rig = self.replayer.rig
        if isinstance(alarm.error, AmptuneError | SampleError) or is_out_of_memory(alarm.error):
            raise alarm.error  # type: ignore[misc]
        diverged = causes.divergence(alarm, training.peak_lr)
        if training.ranks is not None:  # replays would leave the other ranks' collectives unanswered
            located = self.replayer.sites.of_error(alarm.error).describe() if alarm.error else {}
            finding = diverged.model_copy(update={"rank": training.ranks.rank, **located})
            if alarm.error is not None:
                message = f"at step {alarm.number} rank {training.ranks.rank} raises {alarm.message:.300}"
                raise Ended("crash", finding.model_copy(update={"kind": "crash", "message": message, "advice": ""}))
            raise Ended("diverged", finding)
        if alarm.kind == "state" and rig.mode.half_weights:
            raise Ended("diverged", causes.broken_optimizer(rig, training.optimizer, alarm))
        if alarm.kind in ("state", "explosion") or not alarm.steps:
            if alarm.error is not None:
                raise alarm.error
            raise Ended("diverged", diverged)
        provisionally(diverged)
        before = self.survey.curer.added
        self.probe(alarm, training)
        provisionally(None)
        if self.survey.curer.added != before:
            return
        if alarm.error is None:  # the step passes when it is replayed
            raise Ended("diverged", diverged)
        place = self.replayer.sites.of_error(alarm.error).describe()
        message = f"step {alarm.number} raises {alarm.message:.300}"
        raise Ended("crash", Finding(kind="crash", message=message, step=alarm.number, **place))

    def probe(self, alarm: Alarm, training: Training) -> None:
        """A run that is blowing up overflows fp16 before fp32; an allowlist must not hide that."""
        self.replayer.rig.restore(alarm.steps[0])
        if alarm.number and (risen := training.level.risen()):
            if alarm.kind == "skip":
                return
            if self._fails_untrained(alarm.steps[0]):
                raise TwinFails(alarm.steps[0])
            named = replace(alarm, term=alarm.term or risen[1] or None)
            raise Ended("diverged", causes.divergence(named, training.peak_lr, f"; {risen[0]}"))
        self.survey.clear(alarm.steps, silent=False)

    def fp32_fails(self, step: Step, ordinary: list[Draw], peak_lr: float) -> Ended:
        """What fails from the first weights on is the workload's fault; what fails later may be the rate's."""
        untrained = self._fails_untrained(step)
        subject = replace(self.start, draw=step.draw, number=step.number) if untrained else step
        finding = causes.workload_fault(self.replayer, subject, ordinary)
        if finding is None:
            finding = Finding(kind="crash", message="a step failed in fp32, and passed when it was replayed")
            return Ended("crash", finding)
        if untrained or step.draw is None or self.survey.judge.twin(subject).forward_ok:
            return Ended("diverged", finding)
        message = f"at step {step.number}, with the learning rate at {peak_lr:.3g}: {finding.message}"
        update = {"kind": "divergence", "message": message, "advice": "lower the learning rate, or guard this line"}
        return Ended("diverged", finding.model_copy(update=update))

    def _fails_untrained(self, step: Step) -> bool:
        return step.draw is not None and not self.replayer.run(replace(self.start, draw=step.draw), FP32).ok
