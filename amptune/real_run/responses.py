"""What a real run does about a step that has gone wrong: cure it, leave it out, or stop."""

from collections import deque
from pathlib import Path
from weakref import WeakSet

from torch.optim import Optimizer

from amptune.diagnosis.headroom import PeakLimit
from amptune.real_run.attachment import RealRun
from amptune.real_run.examine import Cause
from amptune.real_run.journal import Journal
from amptune.real_run.replay.starts import StepStart
from amptune.real_run.watched import WatchedModels
from amptune.runtime.bad_step import SKIPS, Symptom
from amptune.runtime.optimizers import weights_of
from amptune.study.runs import Action

WINDOW = 100  # steps; a run stops once more than `SKIPS` of them could not be cured

Stop = tuple[str, Path | None]  # the message, and the saved step


class Responses:
    def __init__(self, run: RealRun, journal: Journal) -> None:
        self.run, self.journal, self.on_fault = run, journal, run.orders.on_fault
        self.left_out: WeakSet[Optimizer] = WeakSet()  # whose next update is not to be made
        self._uncured: deque[int] = deque(maxlen=SKIPS)  # the latest such steps
        self._examined_at = -1
        self._left_in_vain = 0  # steps that the script has left, and for which no cure was found

    def examine(
        self,
        models: WatchedModels,
        step: int,
        start: StepStart | None,
        symptom: Symptom | None,
        limit: PeakLimit | None,
    ) -> Cause:
        """A data set may hold many bad samples. After the first few, only one now and then is worth its replays."""
        if symptom is not None and symptom.kind != "zero":
            if self.on_fault == "warn" and self._uncured and self._uncured[-1] == step - 1:
                return Cause("unknown")
            has_seen_enough = len(self._uncured) == SKIPS and not self._keeps_happening(step)
            if has_seen_enough and step < self._examined_at + WINDOW * SKIPS:
                return Cause("unknown")
            self._examined_at = step
        return models.examine(start, symptom, limit)

    def act(
        self,
        models: WatchedModels,
        step: int,
        start: StepStart | None,
        cause: Cause,
        symptom: Symptom | None,
        speaks: bool,
    ) -> Stop | None:
        """Every rank does, with the same cause and symptom, and one of them `speaks`."""
        is_collapse = symptom is not None and symptom.kind == "scale"
        spoilt = symptom is not None and symptom.kind != "zero" and not is_collapse
        if not (cause.findings or spoilt or (is_collapse and self.on_fault != "cure")):
            models.cure(cause.regions)  # that one rank has found by itself, and has told of
            return None
        reason = symptom.message if symptom else "a value is about to leave fp16's range"
        if self.on_fault != "cure":
            return self._as_the_guard(models, step, start, cause, reason, speaks)
        stops = cause.kind == "diverged"
        if cause.kind not in ("precision", "diverged", "scaler", "own"):
            if self._keeps_happening(step):
                stops, reason = True, f"{reason}, as on {SKIPS} other steps of the last {WINDOW}"
            self._uncured.append(step)
        file = models.write(start, reason, cause) if speaks and (stops or cause.regions) else None
        if is_collapse and cause.regions:
            spoilt = True
            models.raise_scale_again()
        if spoilt:
            self._undo(models, start)
        models.cure(cause.regions)
        if speaks:
            action: Action = "stopped" if stops else "cured" if cause.regions else "skipped"
            self.journal.tell(action, step, reason, cause, file, spoilt)
        return (f"amptune has stopped the run at step {step}: {reason}", file) if stops else None

    def explain(self, models: WatchedModels, start: StepStart, reason: str, exiting: bool) -> Cause:
        """For a step that the script has left. Unless it is `exiting`, a cure is put in force on this rank."""
        if self._left_in_vain >= SKIPS and not exiting:
            return Cause("none")
        cause, curing = models.examine(start, None, None), self.on_fault == "cure"
        self._left_in_vain += not cause.regions
        if not cause.findings or (curing and cause.findings[0].kind == "crash"):  # its traceback says all
            return Cause("none")
        file = models.write(start, reason, cause) if curing else models.save(start, reason)[1]
        self.journal.tell("explained", start.number, reason, cause, file)
        if exiting or not curing:
            return Cause("none")
        if models.has_spoilt_buffers():
            models.attributes.restore(start.attributes)
        models.cure(cause.regions)
        return Cause("none", regions=cause.regions)

    def _as_the_guard(
        self, models: WatchedModels, step: int, start: StepStart | None, cause: Cause, reason: str, speaks: bool
    ) -> Stop | None:
        self._uncured.append(step)
        told: Stop = reason, None
        if speaks and cause != Cause("unknown"):  # which is one more of the same
            told = models.save(start, reason)
            self.journal.tell("stopped" if self.on_fault == "stop" else "warned", step, reason, cause, told[1])
        return told if self.on_fault == "stop" else None

    def _keeps_happening(self, step: int) -> bool:
        return len(self._uncured) == SKIPS and step - self._uncured[0] < WINDOW

    def _undo(self, models: WatchedModels, start: StepStart | None) -> None:
        """The script is left gradients of 0, so that its scaler keeps its scale, and its clipping and logging go on."""
        if start is not None:
            models.attributes.restore(start.attributes)
        for optimizer in self.run.built_rates:
            if self.run.engines.weights_behind(optimizer):
                self.left_out.add(optimizer)
            for weight in weights_of(optimizer):
                if weight.grad is not None:
                    weight.grad.detach().zero_()
                    self.left_out.add(optimizer)
        if self.run.supplied is not None:
            self.run.supplied.note_overflows(())
