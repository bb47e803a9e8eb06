"""One trial from start to verdict: probe, train, explain what goes wrong, cure it, and go again."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from amptune.diagnosis import causes, growth
from amptune.diagnosis.cure import Curer, Witness
from amptune.diagnosis.headroom import LIMIT, TREND_BELOW
from amptune.diagnosis.inquest import Ended, Inquest
from amptune.diagnosis.replay import Replayer
from amptune.diagnosis.survey import Survey, TwinFails, Uncured
from amptune.diagnosis.sweep import Sweep
from amptune.diagnosis.twin import Judge, Reading
from amptune.errors import AmptuneError
from amptune.precision import regions
from amptune.study.plan import Plan
from amptune.study.records import Finding, HardSamples, Outcome, StepLog, TrialRecord
from amptune.trial import data, footprint, health
from amptune.trial.data import SampleError
from amptune.trial.health import Alarm, LossLevel
from amptune.trial.loop import Training
from amptune.trial.ramp import Ramp
from amptune.trial.ranks import RankFault, Ranks
from amptune.trial.rig import FP32, Rig, Step

ORDINARY_PROBES = 4
FIXED_BATCHES = 4  # on which learning is judged
MAX_RESTARTS = 4  # after a fault that only showed in training
SKIPS_PROBED = 3


@dataclass
class Reporter:
    """How a trial tells of its progress. `provisional` is the verdict if the process dies from here on."""

    step: Callable[[StepLog], None] = lambda entry: None
    restart: Callable[[], object] = lambda: None
    provisional: Callable[[TrialRecord | None], None] = lambda record: None


class Examination:
    def __init__(self, rig: Rig, plan: Plan, hard: Sequence[HardSamples], reporter: Reporter | None = None) -> None:
        self.rig, self.plan, self.hard, self.reporter = rig, plan, hard, reporter or Reporter()
        regions.apply(rig.model, rig.settings.fp32)
        self.replayer = Replayer(rig)
        self.judge = Judge(self.replayer)
        self.curer = Curer(self.judge)
        self.survey = Survey(self.judge, self.curer, plan.cure)
        # Ranks run no twins, so their fixed batches are only a last check, and must fit whatever fp32 needs.
        self.twin_batch = rig.settings.batch_per_gpu if plan.ranks == 1 else min(rig.settings.batch_per_gpu, 2)
        self.ordinary, self.hardest = self._draws(self.twin_batch)
        self.hard_samples = list(dict.fromkeys(group.samples[0] for group in hard))
        self.start = rig.moment()
        self.inquest = Inquest(self.survey, self.start)
        self.training: Training | None = None
        self.warnings: list[Finding] = []
        self.headroom_warning: Finding | None = None
        self.measured: dict[str, Any] = {}

    def run(self, saved: Sequence[Step] = ()) -> TrialRecord:
        """`saved` are steps from the guard, which the allowlist must cover too."""
        try:
            try:
                self._examine_within_memory(saved)
            except TwinFails as failure:
                peak_lr = self.training.peak_lr if self.training else 0.0
                raise self.inquest.fp32_fails(failure.step, self.ordinary, peak_lr) from None
        except Ended as end:
            return self._record(end.outcome, end.findings)
        except Uncured:
            return self._record("diverged")
        except RankFault as fault:
            return self._record("rank-fault", [fault.finding])
        except SampleError as error:
            return self._record("diverged", [causes.unreadable(self.replayer, error)])
        except Exception as error:
            if not footprint.is_out_of_memory(error):
                raise
            return self._record("out-of-memory", [self._too_large(f"runs out of memory ({error!s:.120})")])
        return self._record("stable")

    def _draws(self, batch_size: int) -> tuple[list[data.Draw], list[data.Draw]]:
        draws = data.random_draws(len(self.rig.task.dataset), batch_size, self.plan.seed)
        return list(itertools.islice(draws, ORDINARY_PROBES)), data.hard_draws(self.hard, draws)

    def _examine_within_memory(self, saved: Sequence[Step]) -> None:
        """That only fp32 runs out of memory says nothing against half precision: take smaller twins."""
        rig = self.rig
        while True:
            try:
                return self._examine(saved)
            except Exception as error:
                only_the_twin = rig.mode.half and rig.last_mode == FP32 and self.plan.ranks == 1
                if not (only_the_twin and footprint.is_out_of_memory(error)):
                    raise
            if self.twin_batch == 1 or saved:
                message = "no twin could be had: fp32 runs out of memory"
                raise Ended("untested", Finding(kind="untested", message=message, advice="use smaller samples"))
            self.twin_batch //= 2
            self.ordinary, self.hardest = self._draws(self.twin_batch)
            message = f"fp32 ran out of memory, so twins were taken on batches of {self.twin_batch}"
            advice = "a fault that needs a larger batch can be missed: run with amptune.Guard"
            self.warnings = [Finding(kind="small-twins", severity="warning", message=message, advice=advice)]

    def _examine(self, saved: Sequence[Step]) -> None:
        rig, plan = self.rig, self.plan
        if plan.ranks == 1 and plan.stage not in ("control", "repair", "margin"):
            if finding := data.walk_sampler(rig.task, rig.settings.batch_per_gpu, rig.settings.gpus, plan.seed):
                raise Ended("rank-fault", finding)
            self._measure()
        for step in saved:
            self._replay(step)
        if not plan.steps:
            return
        if plan.probe and plan.stage != "confirm":  # first weights were probed before it became a candidate
            self.survey.clear(self._probes(self.start))
        for _ in range(MAX_RESTARTS):
            before = self.curer.added
            if self._train() and self._probe_trained() and self.curer.added == before:
                break
        else:
            message = f"new precision faults still turned up after {MAX_RESTARTS} cures"
            raise Ended("diverged", Finding(kind="overflow", message=message, advice="use bf16 or fp32"))
        if self.curer.added:  # regions change both figures
            self._measure()

    def _replay(self, saved: Step) -> None:
        """Weights that have already blown up say nothing about precision, in a search or alone."""
        self.rig.restore(self.start)
        level = self._level()
        self.rig.restore(saved)
        if risen := level.risen():
            message = f"the run had diverged before step {saved.number}: from its first weights to these, {risen[0]}"
            advice = "lower the learning rate, and go on from an earlier checkpoint"
            finding = Finding(
                kind="divergence", message=message, advice=advice, step=saved.number, term=risen[1] or None
            )
            if self.plan.stage == "replay":
                raise Ended("diverged", finding)
            self.warnings.append(finding.model_copy(update={"severity": "warning"}))
        else:
            self.survey.clear([saved], silent=False)
            self.survey.clear([replace(saved, same_dropout=True)])

    def _measure(self) -> None:
        self.rig.restore(self.start)
        ordinary, hardest = self._draws(self.rig.settings.batch_per_gpu)
        known_to_fit = self.plan.stage == "confirm" and not self.curer.added
        crowds = 0 if known_to_fit else min(sum(group.crowd for group in self.hard), 2)
        size = footprint.measure(self.rig, self.start, [ordinary[0], *hardest[:crowds]])
        self.measured.update(half_share=size.half_share, peak_memory_gb=size.memory_gb)
        self.measured.setdefault("base_half_share", size.half_share)
        if self.plan.memory_gb and size.memory_gb and size.memory_gb > self.plan.memory_gb:
            how = "of tensors (counted, not measured on a GPU)" if self.rig.backend.emulated else "on the GPU"
            what = f"needs {size.memory_gb:.3g} GB {how}, over memory_gb ({self.plan.memory_gb:g})"
            raise Ended("out-of-memory", self._too_large(what))

    def _too_large(self, what: str) -> Finding:
        message = f"a batch of {self.rig.settings.batch_per_gpu} a GPU {what}"
        return Finding(kind="out-of-memory", message=message, advice="add smaller values to space.batch_size")

    def _probes(self, moment: Step) -> list[Step]:
        return [replace(moment, draw=draw, same_dropout=True) for draw in (*self.ordinary, *self.hardest)]

    def _train(self) -> bool:
        """False if a fault was cured on the way, so that the training must start again."""
        rig, plan = self.rig, self.plan
        rig.restore(self.start)
        self.reporter.restart()
        level = self._level()
        ranks = Ranks(rig) if plan.ranks > 1 else None
        self.training = training = Training(
            rig, Ramp.of(rig), level, plan.steps, plan.seed, self.hard_samples, ranks, self.reporter.step
        )
        skips = 0
        while not training.finished:
            alarm = training.advance()
            if alarm is not None and alarm.kind != "skip":
                self.inquest.explain(alarm, training, self._provisionally)
                return False
            if alarm is not None and plan.probe and (skips := skips + 1) <= SKIPS_PROBED:
                now, before = rig.moment(), self.curer.added
                self.inquest.probe(alarm, training)
                if self.curer.added != before:
                    return False
                rig.restore(now)
        frozen = causes.frozen_weights(rig, health.unmoved(rig, training.optimizer, self.start.weights))
        training.optimizer.state.clear()  # twice the model under Adam, and no probe needs it
        after = health.fixed_losses(rig, level.draws)
        if risen := level.risen(now=after):
            alarm = Alarm("explosion", risen[0], plan.steps, term=risen[1])
            raise Ended("diverged", causes.divergence(alarm, training.peak_lr))
        finite = [name for name, series in after.items() if torch.tensor(series).isfinite().all()]
        self.measured.update(
            loss_before={name: level.before[name] for name in finite if name in level.before},
            loss_after={name: after[name] for name in finite if name in level.before},
            samples_per_second=training.samples_per_second(),
        )
        if frozen:
            raise Ended("not-learning", frozen)
        return True

    def _level(self) -> LossLevel:
        """The losses at the start, on batches that are the same in every trial."""
        task, held_out = self.rig.task, self.rig.task.validation is not None
        draws = data.random_draws(len(task.validation if held_out else task.dataset), self.twin_batch, 0, held_out)
        fixed = list(itertools.islice(draws, FIXED_BATCHES))
        try:
            level = LossLevel(self.rig, fixed)
            if all(torch.tensor(series).isfinite().all() for series in level.before.values()):
                return level
        except Exception as error:
            if (
                self.plan.ranks > 1
                or isinstance(error, AmptuneError | SampleError)
                or footprint.is_out_of_memory(error)
            ):
                raise
        for draw in fixed:
            if not self.judge.twin(step := replace(self.start, draw=draw)).ok:
                raise TwinFails(step)
        self.rig.restore(self.start)
        return LossLevel(self.rig, fixed)

    def _probe_trained(self) -> bool:
        """Look for trouble again in the trained weights. False if that added a region."""
        rig, plan = self.rig, self.plan
        if not plan.probe:
            return True
        before = self.curer.added
        trained = replace(rig.moment(number=plan.steps), random=self.start.random)  # the same dropout, for the trend
        readings = self.survey.clear(self._probes(trained))
        swept = []
        if plan.sweep_seconds and "samples_swept" not in self.measured:
            sweep = Sweep(self.replayer, plan.sweep_seconds, plan.seed, self.twin_batch)
            for step in sweep.suspects(trained, max(self.judge.scale / 16, min(self.judge.scale, 1.0))):
                swept += self.survey.clear([step], silent=False)
            self.measured["samples_swept"] = sweep.covered
            if sweep.rank_fault is not None:
                raise RankFault(sweep.rank_fault)
        if rig.task.evaluate is not False and rig.mode.half:
            steps = [replace(step, training=False) for step in self._probes(trained)[ORDINARY_PROBES - 1 :]]
            steps = [step for step in steps if self.judge.twin(step).ok]  # many models give no loss in eval
            self.survey.clear(steps, silent=False)
            self.measured["evaluated"] = bool(steps)
        if rig.mode.half == "float16" and self.curer.added == before:
            self._check_headroom(readings, swept)
        return self.curer.added == before

    def _check_headroom(self, trained: list[Reading], swept: list[Reading]) -> None:
        first = self.survey.latest(self.start.weights)
        if first is None:
            near = any(peak * TREND_BELOW > LIMIT for reading in (*trained, *swept) for peak in reading.peaks.values())
            if not near and self.plan.stage == "confirm":
                return
            first = self.survey.clear(self._probes(self.start), silent=False)
        outlook = growth.outlook_of(first, trained, swept, self.plan.steps)
        self.measured["headroom"] = outlook.table()
        if (done := self.training) and (sites := outlook.climbing()):
            self.rig.restore(self.start)
            again = Training(self.rig, done.ramp, done.level, done.steps, self.plan.seed, self.hard_samples)
            if level := growth.plateau(self.judge, again, [reading.step for reading in trained], sites):
                (first, trained), swept = level, [*first, *trained, *swept]
                outlook = growth.outlook_of(first, trained, swept, growth.stretch_of(done.steps))
        if (ceiling := outlook.ceiling()) and self.plan.cure:
            worst = max((*first, *trained, *swept), key=lambda r: max({0.0, *r.peaks.values()} - ceiling.constants))
            if self.curer.try_cure(Witness(worst.step, ceiling=ceiling)):
                return
        self.headroom_warning = outlook.warning()

    def _provisionally(self, finding: Finding | None) -> None:
        self.reporter.provisional(self._record("diverged", [finding]) if finding else None)

    def _record(self, outcome: Outcome, findings: Sequence[Finding] = ()) -> TrialRecord:
        rig, plan, added = self.rig, self.plan, self.curer.added
        everything = (*findings, *self.curer.findings(), *self.warnings, self.headroom_warning, self.curer.warning())
        return TrialRecord(
            stage=plan.stage,
            settings=rig.settings.but(fp32=(*rig.settings.fp32, *added)),
            seed=plan.seed,
            ranks=plan.ranks,
            outcome=outcome,
            findings=tuple(f.model_copy(update={"precision": rig.mode.name}) for f in everything if f),
            added=added,
            probed=plan.probe,
            steps=self.training.number if self.training else 0,
            steps_run=rig.forward_passes,
            peak_lr=self.training.peak_lr if self.training else 0.0,
            **self.measured,
        )
