"""The training loop: an ordinary AMP step, with one read of its vital signs before the optimizer acts."""

import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch

from amptune.precision.compat import first_nonfinite, norms
from amptune.precision.scaler import MIN_SCALE
from amptune.precision.state import FiniteBuffers, RandomState, Values
from amptune.study.records import StepLog
from amptune.trial import data, health
from amptune.trial.data import Draw
from amptune.trial.health import Alarm, LossLevel
from amptune.trial.ramp import Ramp
from amptune.trial.ranks import RankFault, Ranks
from amptune.trial.rig import Rig, Step, Terms

TIMING_WARMUP = 3  # steps left out of the speed: allocator growth and kernel selection

_Start = tuple[Draw, Values, RandomState]


class Training:
    """One process trains one rank's batches; without `ranks` it takes every rank's batch in turn."""

    def __init__(
        self,
        rig: Rig,
        ramp: Ramp,
        level: LossLevel,
        steps: int,
        seed: int,
        hard_samples: Sequence[int] = (),
        ranks: Ranks | None = None,
        log: Callable[[StepLog], None] = lambda entry: None,
    ) -> None:
        self.rig, self.ramp, self.level, self.steps, self.ranks, self.log = (rig, ramp, level, steps, ranks, log)
        self.optimizer = rig.optimizer()
        self.scaler = rig.backend.scaler(rig.mode)
        self.number = 0
        self.peak_lr = 0.0
        settings = rig.settings
        mine = [ranks.rank] if ranks else range(settings.gpus)
        self._streams = [
            (rank, data.stream(rig.task, settings.batch_per_gpu, rank, settings.gpus, seed)) for rank in mine
        ] * rig.task.accumulate
        # Early enough that what a hard sample sets off has time to show.
        self._hard = {steps // 2 + i: index for i, index in enumerate(hard_samples[: steps // 4])}
        self._buffers = FiniteBuffers(rig.model)
        self._skips: deque[bool] = deque(maxlen=health.SKIP_WINDOW)
        self._seconds: list[float] = []

    @property
    def finished(self) -> bool:
        return self.number >= self.steps

    def samples_per_second(self) -> float | None:
        timed = self._seconds[TIMING_WARMUP:]
        if self.rig.backend.emulated or not timed:
            return None
        return self.rig.settings.batch_size * self.rig.task.accumulate / statistics.median(timed)

    def advance(self) -> Alarm | None:
        """Take one step. Only a "skip" alarm lets the training go on."""
        rig = self.rig
        rig.zero_grad()
        self.ramp.prepare(self.optimizer, self.number, self.steps)
        lr = rig.settings.lr * self.ramp.height * self.ramp.share(self.number, self.steps)
        self.peak_lr = max(self.peak_lr, lr)
        starts: list[_Start] = []
        try:
            draws = self._draws()
            batches = [rig.load(draw) for draw in draws]
            rig.backend.synchronize()
            began = time.perf_counter()
            results = [self._passes(i, draws[i], batch, starts) for i, batch in enumerate(batches)]
        except RankFault:
            raise
        except Exception as error:
            message = f"{type(error).__name__}: {error}"
            return Alarm("exception", message, self.number, self._replayable(starts[-1:]), error=error)
        grads = [p.grad for group in self.optimizer.param_groups for p in group["params"] if p.grad is not None]
        if grads:  # CUDA's scaler refuses a step without any
            self.scaler.unscale_(self.optimizer)
        losses, grad_norm, buffers_finite, scale = self._vital_signs(results, grads)
        skipped = rig.mode.scales_loss and not math.isfinite(grad_norm)
        self._log(losses, lr, grad_norm, scale, skipped)
        if alarm := self._inspect(losses, grad_norm, buffers_finite, starts):
            return alarm
        if not skipped:
            rig.task.clip_gradients()
        if grads:
            with rig.backend.arithmetic(rig.mode) if rig.mode.half_weights else nullcontext():
                self.scaler.step(self.optimizer)
            self.scaler.update()
        rig.backend.synchronize()
        if not skipped:
            self._seconds.append(time.perf_counter() - began)
        return self._after(losses, skipped, scale, starts)

    def check_state(self) -> Alarm | None:
        name = first_nonfinite(health.state_of(self.rig, self.optimizer))
        return Alarm("state", f"{name} is not finite", max(self.number - 1, 0)) if name else None

    def _draws(self) -> list[Draw]:
        draws = [next(stream) for _, stream in self._streams]
        if self.number in self._hard and self._streams[0][0] == 0:
            draws[0] = data.with_samples(draws[0], [self._hard.pop(self.number)])
        return draws

    def _passes(self, position: int, draw: Draw, batch: object, starts: list[_Start]) -> Terms:
        rig = self.rig
        starts.append((draw, rig.carried.capture(), RandomState.capture()))
        syncing = self.ranks is None or position == len(self._streams) - 1
        with rig.backend.arithmetic(rig.mode), nullcontext() if syncing else self.ranks.model.no_sync():  # type: ignore[union-attr]
            terms = self.ranks.forward(batch, self.number) if self.ranks else rig.forward(batch, rig.mode)
            total = rig.total(terms)
            if len(self._streams) > 1:
                total = total / len(self._streams)
            if total.requires_grad:
                self.scaler.scale(total).backward()
        if self.ranks and syncing:
            self.ranks.check_used(self.number)
        return {name: term.detach() for name, term in terms.items()}

    def _vital_signs(
        self, results: list[Terms], grads: list[torch.Tensor]
    ) -> tuple[list[dict[str, float]], float, bool, float]:
        """The one host sync that watching adds to a step."""
        one = torch.ones((), device=self.rig.backend.device)
        sizes = [
            torch.stack(norms(tensors)).norm().float() if tensors else 0 * one
            for tensors in (grads, list(self._buffers.now().values()))
        ]
        terms = [term.to(one) for result in results for term in result.values()]
        grad_norm, buffer_norm, scale, *flat = torch.stack([*sizes, self.scaler.scale(one), *terms]).tolist()
        values = iter(flat)
        losses = [{name: next(values) for name in result} for result in results]
        return losses, grad_norm, math.isfinite(buffer_norm), scale

    def _inspect(
        self, losses: list[dict[str, float]], grad_norm: float, buffers_finite: bool, starts: list[_Start]
    ) -> Alarm | None:
        for start, values in zip(starts, losses):
            for term, value in values.items():
                if not math.isfinite(value):
                    return Alarm("loss", f"{term} is {value}", self.number, self._replayable([start]), term)
        if not buffers_finite and (name := first_nonfinite(self._buffers.now())):
            return Alarm("buffer", f"the buffer {name} is not finite", self.number, self._replayable(starts))
        if not math.isfinite(grad_norm) and not self.rig.mode.scales_loss:
            return Alarm("gradient", f"the gradient norm is {grad_norm}", self.number, self._replayable(starts))
        return None

    def _after(self, losses: list[dict[str, float]], skipped: bool, scale: float, starts: list[_Start]) -> Alarm | None:
        number, settled = self.number, bool(self._skips)
        if settled or not skipped:  # the scaler's first skips only look for its scale, and are not counted
            self.number += 1
            self._skips.append(skipped)
        if skipped and scale <= MIN_SCALE:
            return Alarm("scale", f"the loss scale fell to {scale:.3g}", number, self._replayable(starts))
        if skipped and sum(self._skips) > health.SKIP_WINDOW // 2:
            message = f"the scaler skipped {sum(self._skips)} of the last {len(self._skips)} steps"
            return Alarm("scale", message, number, self._replayable(starts))
        due = self.rig.mode.half_weights or self.finished or number % health.STATE_PERIOD == 0
        if due and (alarm := self.check_state()):
            return alarm
        total = sum(self.rig.settings.weight(name) * value for name, value in losses[0].items())
        if self.ranks is None and (risen := self.level.observe(total)):
            return Alarm("explosion", risen[0], number, term=risen[1] or None)
        if skipped and settled:
            return Alarm("skip", "the scaler skipped this step", number, self._replayable(starts))
        return None

    def _replayable(self, starts: list[_Start]) -> tuple[Step, ...]:
        """These batches as they began. The optimizer has not acted since, so the weights are still theirs."""
        weights = self.rig.weights()
        return tuple(Step(weights, carried, random, draw, number=self.number) for draw, carried, random in starts)

    def _log(self, losses: list[dict[str, float]], lr: float, grad_norm: float, scale: float, skipped: bool) -> None:
        means = {name: sum(batch.get(name, 0.0) for batch in losses) / len(losses) for name in losses[0]}
        self.log(
            StepLog(
                step=self.number,
                lr=lr,
                losses={name: value if math.isfinite(value) else None for name, value in means.items()},
                grad_norm=grad_norm if math.isfinite(grad_norm) else None,
                loss_scale=scale if self.rig.mode.scales_loss else None,
                skipped=skipped,
            )
        )
