"""How much of a step runs in half precision, and how much memory it needs on the largest samples."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass

import torch

from amptune.precision.meter import Meter
from amptune.trial import health
from amptune.trial.data import Draw
from amptune.trial.rig import Rig, Step

GB = 2**30


@dataclass(frozen=True)
class Footprint:
    half_share: float | None
    memory_gb: float | None


def is_out_of_memory(error: BaseException | None) -> bool:
    if isinstance(error, MemoryError | torch.cuda.OutOfMemoryError):
        return True
    # The CPU allocator, cuDNN and cuBLAS raise a plain RuntimeError.
    signs = ("out of memory", "can't allocate memory", "_ALLOC_FAILED")
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)


def measure(rig: Rig, start: Step, draws: Sequence[Draw]) -> Footprint:
    """Take a whole step on each batch from `start`, and go back there. Only out-of-memory is raised."""
    share, peak = None, None
    for draw in draws:
        meter = Meter()
        try:
            peak = max(peak or 0, _one_step(rig, draw, meter))
        except Exception as error:
            if is_out_of_memory(error):
                raise
        finally:
            rig.restore(start)
        share = meter.half_share if share is None else share  # of a step that raises, as far as it got
    if share is None and peak is not None:  # a model without matrix products
        share = float(rig.mode.half is not None)
    return Footprint(share, None if peak is None else peak / GB)


def _one_step(rig: Rig, draw: Draw, meter: Meter) -> int:
    optimizer, batch = rig.optimizer(), rig.load(draw)
    if not rig.backend.emulated:
        torch.cuda.reset_peak_memory_stats()
    with rig.backend.arithmetic(rig.mode), meter:
        rig.total(rig.forward(batch, rig.mode)).backward()
    passes = meter.peak_bytes if rig.backend.emulated else torch.cuda.max_memory_allocated()
    with suppress(RuntimeError), rig.backend.arithmetic(rig.mode) if rig.mode.half_weights else nullcontext():
        optimizer.step()
    weights = _size(rig.parameters.values())
    optimizer_state = _size(health.state_of(rig, optimizer).values()) - weights
    # From the second step on the optimizer's state exists during both passes; DDP adds gradient buckets.
    held = optimizer_state + (weights if rig.settings.gpus > 1 else 0)
    if rig.backend.emulated:
        return passes + held + weights + _size(rig.model.buffers())
    return max(passes + held, torch.cuda.max_memory_allocated())


def _size(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)
