"""Judge a half-precision step against its fp32 twin: same weights, batch and random state.

docs/faults.md gives the rule in prose. Fixed tolerances condemn healthy detectors, so a silent
disagreement is weighed against a floor: how far fp32 moves from itself when its weights are disturbed
at the half type's rounding level.
"""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch

from amptune.diagnosis import blame, headroom
from amptune.diagnosis.blame import Blame, Traced, term_gap
from amptune.diagnosis.step import Regions, Replay, Step, StepResult
from amptune.diagnosis.trace.deviation import deviations
from amptune.diagnosis.trace.sites import Site
from amptune.diagnosis.trace.tracer import NonFinite, Tracer
from amptune.emulation.backend import half_dtype
from amptune.formats.modes import FP32, INITIAL_SCALE, MIN_SCALE, Mode

GRADIENT_LIMIT = 0.2  # |g_half - g_twin| / |g_twin|
TERM_LIMIT = 0.25
STRICTER = 0.25  # both limits shrink by this once whole numbers are seen to round
PARAMETER_LIMIT = 0.5  # of one parameter's gradient, where the trace shows underflow
FAINTEST = 1e-10  # a gradient below this (rms) moves no weight, even under Adam
MINOR_TERM = 1e-3  # a term under this share of the loss is judged by its gradient alone
FLOORS = 10.0
FLOOR_DRAWS = 3
SCALE_STRIDE = 256.0


class Quantity(NamedTuple):
    """What is compared: a loss term, one parameter's gradient, or with neither the whole gradient."""

    term: str | None = None
    parameter: str | None = None


Gaps = dict[Quantity, float]  # relative distances from the twin


@dataclass(frozen=True)
class Comparison:
    """One step, beside its twin."""

    step: Step
    hard: tuple[Blame, ...] = ()  # an exception, inf or NaN: one step is proof
    silent: Blame | None = None  # finite, but far from the twin
    clear: bool = False  # the silent fault stands out from the floor
    located: bool = False  # and arithmetic, not a flipped choice, is behind it
    jump: float = 0.0  # the error of the operator that is blamed for it
    gap: float = 0.0  # the gradient's or a term's distance from the twin, whichever is larger
    peaks: headroom.Peaks = field(default_factory=dict)
    half_work: dict[Site, int] = field(default_factory=dict)
    work: int = 0


class Twins:
    """Compares steps in `mode` with their twins. It remembers the twins, and the loss scale that last worked."""

    def __init__(self, mode: Mode) -> None:
        self.mode, self.rounding = mode, torch.finfo(half_dtype(mode)).eps / 2
        self.scale = INITIAL_SCALE if mode.scales_loss else 1.0
        self._twins: WeakKeyDictionary[Step, StepResult] = WeakKeyDictionary()
        self._floors: WeakKeyDictionary[Step, list[Gaps]] = WeakKeyDictionary()
        self._traced: tuple[Step, float, Traced] | None = None  # traces are large: only the last is kept

    def of(self, step: Step) -> StepResult:
        if step not in self._twins:
            self._twins[step] = step.run(Replay(FP32))
        return self._twins[step]

    def compare(
        self, step: Step, regions: Regions = (), silent: bool = True, limit: headroom.PeakLimit | None = None
    ) -> Comparison:
        """Without `silent`, only hard faults are looked for. A step whose twin fails has none of either."""
        if not self.of(step).ok or self.mode.half is None:
            return Comparison(step)
        half = self._half(step, regions, self.scale)
        hard = self._hard(step, half, backward=False)
        if not hard and not half.result.ok:
            half = self._lower_scale(step, regions, half)
            hard = [] if half.result.ok else self._hard(step, half, backward=True)
        if not hard and limit is not None and (above := limit.first_above(half.trace)):
            hard = [blame.for_peak(*above, limit.trend)]
        half_work: dict[Site, int] = {}
        for op in (op for op in half.trace.ops if op.flops and op.half):
            half_work[op.site] = half_work.get(op.site, 0) + op.flops
        work = sum(op.flops for op in half.trace.ops)
        found = Comparison(step, tuple(hard), peaks=headroom.peaks(half.trace), half_work=half_work, work=work)
        return self._silent(found, regions, half) if silent and step.training and not hard else found

    def _half(self, step: Step, regions: Regions, scale: float, keep_samples: bool = False) -> Traced:
        trace = Tracer(step.sites, keep_samples)
        return Traced(step.run(Replay(self.mode, regions, scale, trace)), trace)

    def _traced_twin(self, step: Step, scale: float) -> Traced:
        if self._traced is None or self._traced[:2] != (step, scale):
            self._traced, trace = None, Tracer(step.sites, keep_samples=True)
            self._traced = step, scale, Traced(step.run(Replay(FP32, None, scale, trace)), trace)
        return self._traced[2]

    def _hard(self, step: Step, half: Traced, backward: bool) -> list[Blame]:
        """An exception, or inf or NaN at a place where the twin makes none."""
        runs = half.result.forward_ok
        origins = [o for o in half.trace.nonfinite if o.op.backward == backward and not (o.is_mask and runs)]
        if not origins and runs and not backward:
            return []
        twin = self._traced_twin(step, MIN_SCALE if backward and self.mode.scales_loss else self.scale)
        intended = {(origin.op.site, origin.op.backward) for origin in twin.trace.nonfinite}
        own: dict[object, NonFinite] = {}
        for origin in sorted(origins, key=lambda origin: origin.is_mask):
            if (origin.op.site, origin.op.backward) not in intended and not (own and origin.is_mask):
                own.setdefault((origin.op.site.code, origin.op.site.line), origin)
        if half.result.error is not None and all(origin.is_mask for origin in own.values()):
            return [blame.for_exception(half, self.mode)]
        if not own and (backward or not runs):  # fp32 has infinities there too, but survives them
            if not (first := half.result.origin or next(iter(origins), None)):
                return [blame.for_exception(half, self.mode)]
            own[None] = first
        return [blame.for_nonfinite(origin, half, twin, self.mode) for origin in own.values()]

    def _lower_scale(self, step: Step, regions: Regions, half: Traced) -> Traced:
        """A backward overflow that a lower loss scale removes is the scaler's business."""
        scale = self.scale
        while self.mode.scales_loss and not half.result.ok and scale > MIN_SCALE:
            scale = max(scale / SCALE_STRIDE, MIN_SCALE)
            half = self._half(step, regions, scale)
        if half.result.ok:
            self.scale = scale
        return half

    def _raise_scale(self, step: Step, regions: Regions, half: Traced) -> Traced:
        """Go back up to the scale at which the scaler would settle, before blaming underflow."""
        peak = max((op.peak for op in half.trace.ops if op.backward and op.half), default=0.0)
        room = 2.0 ** math.floor(math.log2(torch.finfo(torch.float16).max / peak)) if peak else math.inf
        scale = min(self.scale * room, INITIAL_SCALE)
        while scale > self.scale:
            if (higher := self._half(step, regions, scale)).result.ok:
                self.scale = scale
                return higher
            scale /= 4
        return half

    def _silent(self, found: Comparison, regions: Regions, half: Traced) -> Comparison:
        step, twin, dtype = found.step, self.of(found.step), half_dtype(self.mode)
        rounds_integers = any(op.lost_integers for op in half.trace.ops)
        excess = _excess(step, half, twin, rounds_integers)
        if excess and self.mode.scales_loss and self.scale < INITIAL_SCALE:
            half = self._raise_scale(step, regions, half)
            excess = _excess(step, half, twin, rounds_integers)
        found = replace(
            found, gap=max(gap for what, gap in _gaps(step, half.result, twin).items() if not what.parameter)
        )
        clear = self._above_floor(step, excess) if excess else []
        if not clear and all(what.parameter for what in excess):
            return found
        half = self._half(step, regions, self.scale, keep_samples=True)
        apart = deviations(half.trace, self._traced_twin(step, self.scale).trace, dtype)
        worst = max(clear or excess, key=lambda what: (what == Quantity(), excess[what]))
        if worst.parameter:
            apart = [one for one in apart if one.cause == "underflow" and one.twin_peak > FAINTEST * self.scale]
        # A matching or a top-k that flips between near-equal scores trains just as well, and explains any
        # distance from the twin. Beside one, only a region that removes the distance proves a fault.
        if any(one.cause == "tie" for one in apart) and not rounds_integers:
            clear = []
        apart = [one for one in apart if one.cause != "tie"]
        if not apart and not worst.parameter and clear:
            apart = deviations(half.trace, self._traced_twin(step, self.scale).trace, dtype, gradual=True)
        if not apart:
            return found
        detail = (
            f"the gradient{f' of {worst.parameter}' * bool(worst.parameter)} is off by {excess[worst]:.0%} from fp32's"
        )
        if term := worst.term:
            detail = f"{term} is {half.result.terms.get(term, 0.0):.4g}; in fp32 it is {twin.terms[term]:.4g}"
        return replace(
            found,
            silent=blame.for_deviation(apart, half, twin, max(excess.values()), detail, self.mode),
            clear=bool(clear),
            jump=max(one.error for one in apart[:3]),
            located=apart[0].cause in ("arithmetic", "underflow") or rounds_integers,
        )

    def _above_floor(self, step: Step, excess: Gaps) -> list[Quantity]:
        floors, clear = self._floors.setdefault(step, []), list(excess)
        for draw in range(FLOOR_DRAWS):
            if draw == len(floors):
                floors.append(_gaps(step, step.nudged(draw, self.rounding).run(Replay(FP32)), self.of(step)))
            if not (clear := [what for what in clear if excess[what] > FLOORS * floors[draw].get(what, 0.0)]):
                break
        return clear


def _excess(step: Step, half: Traced, twin: StepResult, strict: bool) -> Gaps:
    """The quantities in which `half` is past its absolute limit."""
    underflows = any(op.backward and op.underflows for op in half.trace.ops)

    def limit(what: Quantity) -> float:
        if what.parameter:
            return PARAMETER_LIMIT if underflows else math.inf
        return (TERM_LIMIT if what.term else GRADIENT_LIMIT) * (STRICTER if strict else 1)

    return {what: gap for what, gap in _gaps(step, half.result, twin).items() if gap > limit(what)}


def _gaps(step: Step, other: StepResult, twin: StepResult) -> Gaps:
    major = MINOR_TERM * sum(map(abs, twin.terms.values()))
    gaps = {Quantity(term=t): term_gap(other.terms.get(t, 0.0), v) for t, v in twin.terms.items() if abs(v) > major}
    distance = size = 0.0
    parameters = dict(step.model.named_parameters())
    for name, grad in twin.grads.items():
        apart, length = (other.grads.get(name, 0 * grad) - grad).norm().item(), grad.norm().item()
        distance, size = math.hypot(distance, apart), math.hypot(size, length)
        if length > FAINTEST * math.sqrt(parameters[name].numel()):
            gaps[Quantity(parameter=name)] = apart / length
    return {**gaps, Quantity(): distance / size if size else 0.0}
