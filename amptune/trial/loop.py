"""The training loop: an ordinary AMP step, with one read of its vital signs before the optimizer acts."""

import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch

from amptune.diagnosis.replay import Snapshot, Terms
from amptune.formats.modes import MIN_SCALE
from amptune.runtime.compat import first_nonfinite, norms
from amptune.runtime.state import RandomState, Values
from amptune.study.records import StepLog
from amptune.trial import health
from amptune.trial.health import BadStep, FixedBatches
from amptune.trial.pace import Feed, Pace
from amptune.trial.ranks import Ranks
from amptune.trial.warmup import Warmup
from amptune.workloads.steps import batches
from amptune.workloads.steps.batches import BatchId
from amptune.workloads.steps.live_task import LiveTask, TaskStep

_Start = tuple[BatchId, Values, RandomState]


class Loop:
    """One process trains one rank's batches; without `ranks` it takes every rank's batch in turn."""

    def __init__(
        self,
        live: LiveTask,
        warmup: Warmup,
        fixed: FixedBatches,
        steps: int,
        seed: int,
        hard_samples: Sequence[int] = (),
        ranks: Ranks | None = None,
        log: Callable[[StepLog], None] = lambda entry: None,
        timed: bool = False,
    ) -> None:
        self.live, self.warmup, self.fixed, self.steps, self.ranks, self.log = (live, warmup, fixed, steps, ranks, log)
        self.optimizer = live.optimizer()
        self.scaler = live.backend.scaler(live.mode)
        self.number = 0
        self.peak_lr = 0.0
        settings = live.settings
        mine = [ranks.rank] if ranks else range(settings.gpus)
        self._streams = [
            (rank, batches.stream(live.task, settings.batch_per_gpu, rank, settings.gpus, seed)) for rank in mine
        ] * live.task.accumulate
        # Early enough that what a hard sample sets off has time to show.
        self._hard = {steps // 2 + i: index for i, index in enumerate(hard_samples[: steps // 4])}
        self._skips: deque[bool] = deque(maxlen=health.SKIP_WINDOW)
        self.timed = timed and not (live.backend.emulated or live.backend.careful)
        self.pace = Pace(live.task.workers if self.timed else 0)
        in_turn = (next(stream) for _, stream in itertools.cycle(self._streams))
        self._feed = Feed(live, in_turn, self.pace.workers * len(mine))

    @property
    def finished(self) -> bool:
        return self.number >= self.steps

    def speed(self) -> dict[str, float | None]:
        """The fields of a trial's record."""
        if not (self.timed and (seconds := self.pace.seconds())):
            return {}
        samples = self.live.settings.batch_size * self.live.task.accumulate
        return {"samples_per_second": samples / seconds, "waiting_share": self.pace.waiting_share()}

    def advance(self) -> BadStep | None:
        """Take one step. If it was bad in any way but a "skip", the training cannot go on."""
        live = self.live
        live.zero_grad()
        self.warmup.prepare(self.optimizer, self.number, self.steps)
        lr = live.settings.lr * self.warmup.height * self.warmup.share(self.number, self.steps)
        self.peak_lr = max(self.peak_lr, lr)
        starts: list[_Start] = []
        try:
            began = time.perf_counter()
            hard = self._hard.pop(self.number, None) if self._streams[0][0] == 0 else None
            loaded = [self._feed.take(None if i else hard) for i in range(len(self._streams))]
            waited = time.perf_counter() - began
            results = [self._passes(i, batch_id, batch, starts) for i, (batch_id, batch) in enumerate(loaded)]
        except Exception as error:
            message = f"{type(error).__name__}: {error}"
            return BadStep("exception", message, self.number, self._replayable(starts[-1:]), error=error)
        grads = [p.grad for group in self.optimizer.param_groups for p in group["params"] if p.grad is not None]
        if grads:  # CUDA's scaler refuses a step without any
            self.scaler.unscale_(self.optimizer)
        losses, grad_norm, buffers_finite, scale = self._vital_signs(results, grads)
        skipped = live.mode.scales_loss and not math.isfinite(grad_norm)
        self._log(losses, lr, grad_norm, scale, skipped)
        if bad := self._inspect(losses, grad_norm, buffers_finite, starts):
            return bad
        if not skipped:
            live.task.clip_gradients()
        if grads:
            with live.backend.arithmetic(live.mode) if live.mode.half_weights else nullcontext():
                self.scaler.step(self.optimizer)
            self.scaler.update()
        live.backend.synchronize()
        if not skipped and hard is None:
            self.pace.steps.append((time.perf_counter() - began, waited))
        return self._after(losses, skipped, scale, starts)

    def check_state(self) -> BadStep | None:
        name = first_nonfinite(health.state_of(self.live, self.optimizer))
        return BadStep("state", f"{name} is not finite", max(self.number - 1, 0)) if name else None

    def _passes(self, position: int, batch_id: BatchId, batch: object, starts: list[_Start]) -> Terms:
        live = self.live
        starts.append((batch_id, live.attributes.capture(), RandomState.capture()))
        syncing = self.ranks is None or position == len(self._streams) - 1
        with live.backend.arithmetic(live.mode), nullcontext() if syncing else self.ranks.model.no_sync():  # type: ignore[union-attr]
            terms = self.ranks.forward(batch, self.number) if self.ranks else live.forward(batch, live.mode)
            total = live.total(terms)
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
        one = torch.ones((), device=self.live.backend.device)
        sizes = [
            torch.stack(norms(tensors)).norm().float() if tensors else 0 * one
            for tensors in (grads, list(self.live.buffers.now().values()))
        ]
        terms = [term.to(one) for result in results for term in result.values()]
        grad_norm, buffer_norm, scale, *flat = torch.stack([*sizes, self.scaler.scale(one), *terms]).tolist()
        values = iter(flat)
        losses = [{name: next(values) for name in result} for result in results]
        return losses, grad_norm, math.isfinite(buffer_norm), scale

    def _inspect(
        self, losses: list[dict[str, float]], grad_norm: float, buffers_finite: bool, starts: list[_Start]
    ) -> BadStep | None:
        for start, values in zip(starts, losses):
            for term, value in values.items():
                if not math.isfinite(value):
                    return BadStep("loss", f"{term} is {value}", self.number, self._replayable([start]), term)
        if not buffers_finite and (name := first_nonfinite(self.live.buffers.now())):
            return BadStep("buffer", f"the buffer {name} is not finite", self.number, self._replayable(starts))
        if not math.isfinite(grad_norm) and not self.live.mode.scales_loss:
            return BadStep("gradient", f"the gradient norm is {grad_norm}", self.number, self._replayable(starts))
        return None

    def _after(
        self, losses: list[dict[str, float]], skipped: bool, scale: float, starts: list[_Start]
    ) -> BadStep | None:
        number, settled = self.number, bool(self._skips)
        if settled or not skipped:  # the scaler's first skips only look for its scale, and are not counted
            self.number += 1
            self._skips.append(skipped)
        if skipped and scale <= MIN_SCALE:
            return BadStep("scale", f"the loss scale fell to {scale:.3g}", number, self._replayable(starts))
        if skipped and sum(self._skips) > health.SKIP_WINDOW // 2:
            message = f"the scaler skipped {sum(self._skips)} of the last {len(self._skips)} steps"
            return BadStep("scale", message, number, self._replayable(starts))
        due = self.live.mode.half_weights or self.finished or number % health.STATE_PERIOD == 0
        if due and (bad := self.check_state()):
            return bad
        total = sum(self.live.settings.weight(name) * value for name, value in losses[0].items())
        if self.ranks is None and (risen := self.fixed.observe(total)):
            return BadStep("explosion", risen[0], number, term=risen[1] or None)
        if skipped and settled:
            return BadStep("skip", "the scaler skipped this step", number, self._replayable(starts))
        return None

    def _replayable(self, starts: list[_Start]) -> tuple[TaskStep, ...]:
        """These batches as they began. The optimizer has not acted since, so the weights are still theirs."""
        weights = self.live.snapshot().weights
        return tuple(
            TaskStep(self.live, Snapshot(weights, attributes, random), batch_id, self.number, same_dropout=False)
            for batch_id, attributes, random in starts
        )

    def _log(self, losses: list[dict[str, float]], lr: float, grad_norm: float, scale: float, skipped: bool) -> None:
        means = {name: sum(batch.get(name, 0.0) for batch in losses) / len(losses) for name in losses[0]}
        self.log(
            StepLog(
                step=self.number,
                lr=lr,
                losses={name: value if math.isfinite(value) else None for name, value in means.items()},
                grad_norm=grad_norm if math.isfinite(grad_norm) else None,
                loss_scale=scale if self.live.mode.scales_loss else None,
                skipped=skipped,
            )
        )
