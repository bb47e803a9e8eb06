"""Run one step again: in half precision, as its fp32 twin, or as a twin with disturbed weights."""

import copy
import math
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache

import torch

from amptune.diagnosis.sites import NOWHERE, Site, Sites
from amptune.diagnosis.tracer import Event, Tracer
from amptune.errors import AmptuneError
from amptune.formats.modes import Mode
from amptune.precision.backend import half_dtype
from amptune.precision.compat import HALF, OperatorMode, first_nonfinite
from amptune.precision.dropout import SameDropout
from amptune.precision.state import FiniteBuffers
from amptune.trial.footprint import is_out_of_memory
from amptune.trial.rig import Rig, Step, Weights

SKETCH = 1021  # numbers kept of each gradient; distances between sketches are within a few percent


@dataclass
class Pass:
    """What one forward and backward pass gave."""

    terms: dict[str, float] = field(default_factory=dict)
    grads: dict[str, torch.Tensor] = field(default_factory=dict)  # sketched and unscaled
    error: str | None = None
    error_site: Site = NOWHERE
    bad_buffer: str | None = None
    trace: Tracer | None = None
    origin: Event | None = None  # of the first non-finite term, gradient or buffer

    @property
    def bad_term(self) -> str | None:
        return next((name for name, value in self.terms.items() if not math.isfinite(value)), None)

    @property
    def forward_ok(self) -> bool:
        return self.error is None and self.bad_term is None and self.bad_buffer is None

    @property
    def ok(self) -> bool:
        return self.forward_ok and all(bool(grad.isfinite().all()) for grad in self.grads.values())

    def symptom(self) -> str:
        if self.error is not None:
            return f"the step raises {self.error}"
        if self.bad_term is not None:
            return f"{self.bad_term} is {self.terms[self.bad_term]}"
        if self.bad_buffer is not None:
            return f"the buffer {self.bad_buffer} is not finite"
        return "the loss is finite but its gradient is not"


class Replayer:
    """Leaves the model at the step that it ran: restore a moment before training on."""

    def __init__(self, rig: Rig) -> None:
        self.rig = rig
        self.sites = Sites(rig.model)
        self._buffers = FiniteBuffers(rig.model)

    def tracer(self, keep_samples: bool = False) -> Tracer:
        return Tracer(self.sites, keep_samples)

    def run(self, step: Step, mode: Mode, scale: float = 1.0, watch: OperatorMode | None = None) -> Pass:
        rig = self.rig
        batch = rig.load(step.draw) if step.batch is None and step.draw else copy.deepcopy(step.batch)
        rig.restore(step, widen=rig.mode.half_weights and not mode.half_weights)
        result = Pass(trace=watch if isinstance(watch, Tracer) else None)
        terms: dict[str, torch.Tensor] = {}
        with ExitStack() as stack:
            if not step.training:
                for module in rig.model.modules():
                    stack.callback(setattr, module, "training", module.training)
                rig.model.eval()
                stack.enter_context(torch.no_grad())
            stack.enter_context(rig.backend.arithmetic(mode))
            if step.same_dropout and not rig.backend.emulated:
                stack.enter_context(SameDropout())
            if watch is not None:
                stack.enter_context(watch)
            try:
                terms = rig.forward(batch, mode, step.training)
                if step.training and (total := rig.total(terms)).requires_grad:
                    (total.float() * scale).backward()
            except Exception as error:
                if is_out_of_memory(error) or isinstance(error, AmptuneError):
                    raise
                result.error = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.200}"
                result.error_site = self.sites.of_error(error)
        self._collect(result, terms, scale)
        return result

    def _collect(self, result: Pass, terms: dict[str, torch.Tensor], scale: float) -> None:
        rig = self.rig
        grads = {name: p.grad for name, p in rig.parameters.items() if p.grad is not None}
        result.terms = {name: term.item() for name, term in terms.items()}
        result.grads = {name: _sketch(grad) / scale for name, grad in grads.items()}
        result.bad_buffer = first_nonfinite(self._buffers.now())
        if result.trace is not None and not result.ok:
            writers = (result.trace.writer(tensor) for tensor in (*terms.values(), *grads.values()))
            result.origin = next((op.origin for op in writers if op is not None and op.origin), None)
        rig.zero_grad()

    def disturbed(self, step: Step, seed: int, dtype: torch.dtype | None = None) -> Step:
        """`step`, with its weights moved at the rounding level of the rig's half type, and kept as `dtype`."""
        generator = torch.Generator().manual_seed(seed)
        level = torch.finfo(half_dtype(self.rig.mode)).eps / 2

        def moved(value: torch.Tensor) -> torch.Tensor:
            noisy = torch.randn(value.shape, generator=generator).mul_(level).add_(1) * value
            return noisy.to(dtype or value.dtype) if value.dtype in HALF else noisy

        return replace(
            step, weights=Weights(tuple(moved(v) if v.is_floating_point() else v for v in step.weights.values))
        )


def _sketch(grad: torch.Tensor) -> torch.Tensor:
    """A short vector with the same distances: rows of the gradient, summed with random signs."""
    flat = grad.detach().to_dense().reshape(-1)
    flat = torch.view_as_real(flat).reshape(-1) if flat.is_complex() else flat.float()
    rows = len(flat) // SKETCH
    if rows < 2:
        return flat.cpu().double()
    folded = _signs(rows).to(flat.device) @ flat[: rows * SKETCH].view(rows, SKETCH)
    return torch.cat([folded, flat[rows * SKETCH :]]).cpu().double()


@cache
def _signs(count: int) -> torch.Tensor:
    return torch.randint(2, (count,), generator=torch.Generator().manual_seed(count)) * 2.0 - 1
