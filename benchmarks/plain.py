"""The textbook AMP loop that benchmarks hold amptune against. None of its health checks run here."""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path

from amptune.precision import regions
from amptune.precision.backend import Backend
from amptune.spec import Settings, load_spec
from amptune.trial import data
from amptune.trial.rig import Rig
from amptune.worker.building import build_rig
from amptune.workloads.protocol import open_workload


def rig_for(spec_file: Path, settings: Settings | None = None, seed: int = 0, **changes: object) -> Rig:
    spec, backend = load_spec(spec_file)[0], Backend.detect()
    workload = open_workload(spec.workload, backend.device)
    rig = build_rig(workload, (settings or workload.complete(spec.base)).but(**changes), seed, backend, lambda: None)
    regions.apply(rig.model, rig.settings.fp32)
    return rig


def losses(
    rig: Rig, seed: int = 0, around: Callable = lambda batch: nullcontext(), check: Callable = dict
) -> Iterator[float]:
    """Train for as long as the caller reads, with the user's own schedule."""
    optimizer, scaler = rig.optimizer(), rig.backend.scaler(rig.mode)
    scheduler = rig.task.schedule(optimizer) if rig.task.schedule else None
    for draw in data.stream(rig.task, rig.settings.batch_size, 0, 1, seed):
        batch = rig.load(draw)
        optimizer.zero_grad()
        with rig.backend.arithmetic(rig.mode):
            with around(batch):
                total = rig.total(check(rig.forward(batch, rig.mode)))
            scaler.scale(total).backward()
        scaler.unscale_(optimizer)
        rig.task.clip_gradients()
        with rig.backend.arithmetic(rig.mode) if rig.mode.half_weights else nullcontext():
            scaler.step(optimizer)
        scaler.update()
        if scheduler:
            scheduler.step()
        yield total.item()


def run(rig: Rig, steps: int, seed: int = 0) -> list[float]:
    """The losses, up to the first that is not finite."""
    try:
        values = []
        for value in itertools.islice(losses(rig, seed), steps):
            values.append(value)
            if not math.isfinite(value):
                break
        return values
    finally:
        regions.remove(rig.model)
