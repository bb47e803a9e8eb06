"""Explain a failure that fp32 shares: a sample, a formula, the optimizer or the learning rate."""

from dataclasses import replace
from typing import Any

import torch

from amptune.diagnosis import saved
from amptune.diagnosis.replay import Pass, Replayer
from amptune.diagnosis.sites import NOWHERE
from amptune.precision.backend import half_dtype
from amptune.study.records import Finding
from amptune.trial.data import Draw, SampleError
from amptune.trial.health import Alarm
from amptune.trial.rig import FP32, Rig, Step

FROZEN = 0.9  # share of a half parameter's values that never move
NOTHING_MOVES = 0.99  # share of all fp32 values


def divergence(alarm: Alarm, lr: float, detail: str = "") -> Finding:
    return Finding(
        kind="divergence",
        message=f"at step {alarm.number}, with the learning rate at {lr:.3g}, {alarm.message}{detail}",
        advice="lower the learning rate" + (f" or the weight of {alarm.term}" if alarm.term else ""),
        step=alarm.number,
        term=alarm.term,
    )


def unreadable(replayer: Replayer, error: SampleError) -> Finding:
    cause = error.__cause__ or error
    return Finding(
        kind="bad-sample",
        message=f"loading sample {error.index} raises {type(cause).__name__}: {cause}",
        advice="mend or remove this sample",
        sample=error.index,
        sample_name=replayer.rig.name_of(error.index),
        **replayer.sites.of_error(cause).describe(),
    )


def workload_fault(replayer: Replayer, step: Step, others: list[Draw]) -> Finding | None:
    """Why `step` fails in fp32, given `others` to tell a bad sample from a bad formula. None if it passes."""
    failed = replayer.run(step, FP32, watch=replayer.tracer())
    if failed.ok:
        return None
    place, cause = _blame(failed)
    fields = {"step": step.number, "term": failed.bad_term, **place}
    good = next((d for d in others if replayer.run(replace(step, draw=d, batch=None), FP32).ok), None)
    if good is None:
        advice = "keep the argument away from the singular point, with an epsilon inside the function or a clamp"
        message = f"in fp32 too, on every batch tried, {cause}"
        return Finding(kind="singular-formula", message=message, advice=advice, **fields)
    if step.draw is None:
        position, sample, name = saved.culprit(replayer, step)
        which = "the saved batch" if position is None else f"item {position} of the saved batch"
    else:
        sample, name = _narrow(replayer, step, good), None
        which = f"the batch of samples {list(step.draw.samples[:16])}"
    if sample is not None:
        which, name = f"sample {sample}", replayer.rig.name_of(sample)
    which += f" ({name})" if name else ""
    return Finding(
        kind="singular-formula" if failed.forward_ok else "bad-sample",
        message=f"in fp32 too, on {which}, {cause}",
        advice="mend or filter such samples, or guard this line against them; precision is not the cause",
        sample=sample,
        sample_name=name,
        **fields,
    )


def _blame(failed: Pass) -> tuple[dict[str, Any], str]:
    events = failed.trace.events if failed.trace else []
    event = failed.origin or next((e for e in reversed(events) if not e.is_mask), None)
    if failed.error is not None and (event is None or not event.nan):
        return failed.error_site.describe(), failed.symptom()
    if event is None:  # the batch itself holds inf or NaN
        ops = failed.trace.ops if failed.trace else []
        site = next((op.site for op in ops if not op.finite), NOWHERE)
        return site.describe(), f"the input is not finite, so {failed.symptom()}"
    op = event.op
    what = "the gradient of this line is" if op.backward else f"{op.name} gives"
    cause = f"{what} {'NaN' if event.nan else 'inf'}" + (" (at an argument of 0)" if event.pole else "")
    return {**op.site.describe(), "operator": op.name}, f"{cause}, so {failed.symptom()}"


def _narrow(replayer: Replayer, step: Step, good: Draw) -> int | None:
    """Bisect the batch, filling it up from a good one so that its size and statistics stay ordinary."""
    assert step.draw is not None
    draw = step.draw
    filler = [index for index in good.samples if index not in draw.samples] or list(good.samples)

    def fails(suspects: list[int]) -> bool:
        mixed = tuple(i if i in suspects else filler[n % len(filler)] for n, i in enumerate(draw.samples))
        return not replayer.run(replace(step, draw=Draw(mixed, draw.seed), batch=None), FP32).ok

    suspects = list(dict.fromkeys(draw.samples))
    if len(suspects) > 1 and fails([]):
        return None
    while len(suspects) > 1:
        middle = len(suspects) // 2
        suspects = next((part for part in (suspects[:middle], suspects[middle:]) if fails(part)), [])
    return suspects[0] if suspects else None


def broken_optimizer(rig: Rig, optimizer: torch.optim.Optimizer, alarm: Alarm) -> Finding:
    """Half weights went non-finite in an optimizer step, from finite gradients."""
    dtype = half_dtype(rig.mode)
    eps = optimizer.defaults.get("eps")
    reason = f"its state is kept in {rig.mode.half}"
    if isinstance(eps, float) and torch.tensor(eps, dtype=dtype) == 0:
        info = torch.finfo(dtype)
        reason = (
            f"its eps ({eps:g}) is 0 in {rig.mode.half}, and so is the square of any gradient under "
            f"{(info.tiny * info.eps) ** 0.5:.1g}, so it divides by zero at every learning rate"
        )
    return Finding(
        kind="optimizer",
        message=f"the optimizer is the cause: after step {alarm.number} of {type(optimizer).__name__}, with finite "
        f"gradients, {alarm.message}; {reason}",
        advice="keep the weights in fp32 and use autocast (precision fp16 or bf16), with a smaller batch if need be",
        step=alarm.number,
    )


def frozen_weights(rig: Rig, counts: dict[str, tuple[int, int]]) -> Finding | None:
    stuck, pulled = (sum(column) for column in zip(*counts.values(), (0, 0)))
    if not rig.mode.half_weights:
        if not pulled or stuck < NOTHING_MOVES * pulled:
            return None
        message = f"at a learning rate of {rig.settings.lr:.3g} no weight moves, even in fp32"
        return Finding(kind="not-learning", message=message, advice="raise the learning rate")
    names = [name for name, (still, total) in counts.items() if still >= FROZEN * total]
    if not names and stuck <= pulled / 2:
        return None
    names = names or sorted(counts, key=lambda name: -counts[name][0])
    listed = ", ".join(names[:6]) + (f" and {len(names) - 6} more" if len(names) > 6 else "")
    return Finding(
        kind="frozen-weights",
        message=f"updates are too small for {rig.mode.half} weights and round away: {stuck / pulled:.0%} of the "
        f"values that have a gradient never move, in {listed}",
        advice="keep the weights in fp32 and use autocast (precision fp16 or bf16)",
        module=names[0].rpartition(".")[0] or None,
    )
