"""Judge a half-precision step against its fp32 twin: same weights, batch and random state.

docs/faults.md gives the rule in prose. Fixed tolerances condemn healthy detectors, so a silent
disagreement is weighed against a floor: how far fp32 moves from itself when its weights are disturbed
at the half type's rounding level.
"""

import math
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch

from amptune.diagnosis import faults, headroom
from amptune.diagnosis.drift import drifts
from amptune.diagnosis.faults import Fault, term_gap
from amptune.diagnosis.replay import Pass, Replayer
from amptune.diagnosis.sites import Site
from amptune.diagnosis.tracer import Event, Tracer
from amptune.precision.backend import half_dtype
from amptune.precision.scaler import INITIAL_SCALE, MIN_SCALE
from amptune.trial.rig import FP32, Step

GRADIENT_LIMIT = 0.2  # |g_half - g_twin| / |g_twin|
TERM_LIMIT = 0.25
STRICTER = 0.25  # both limits shrink by this once whole numbers are seen to round
PARAMETER_LIMIT = 0.5  # of one parameter's gradient, where the trace shows underflow
FAINTEST = 1e-10  # a gradient below this (rms) moves no weight, even under Adam
MINOR_TERM = 1e-3  # a term under this share of the loss is judged by its gradient alone
FLOORS = 10.0
FLOOR_DRAWS = 3
SCALE_STRIDE = 256.0


@dataclass
class Reading:
    """One step, judged."""

    step: Step
    twin_fails: bool = False
    hard: list[Fault] = field(default_factory=list)  # one step is proof
    silent: Fault | None = None  # finite, but far from the twin
    clear: bool = False  # the silent fault stands out from the floor
    located: bool = False  # and arithmetic, not a flipped choice, is behind it
    jump: float = 0.0  # the error of the operator that is blamed for it
    gap: float = 0.0  # the gradient's or a term's distance from the twin, whichever is larger
    peaks: headroom.Peaks = field(default_factory=dict)
    half_work: dict[Site, int] = field(default_factory=dict)
    work: int = 0


class Judge:
    def __init__(self, replayer: Replayer) -> None:
        self.replayer = replayer
        self.mode = replayer.rig.mode
        self.scale = INITIAL_SCALE if self.mode.scales_loss else 1.0  # the last one that worked
        self._twins: WeakKeyDictionary[Step, Pass] = WeakKeyDictionary()
        self._floors: WeakKeyDictionary[Step, list[dict[str, float]]] = WeakKeyDictionary()
        self._traced_twin: tuple[Step, float, Pass] | None = None  # traces are large: only the last is kept

    def twin(self, step: Step) -> Pass:
        if step not in self._twins:
            self._twins[step] = self.replayer.run(step, FP32)
        return self._twins[step]

    def read(self, step: Step, silent: bool = True, ceiling: headroom.Ceiling | None = None) -> Reading:
        if not self.twin(step).ok:
            return Reading(step, twin_fails=True)
        reading = Reading(step)
        if self.mode.half is None:
            return reading
        half, trace = self._half(step, self.scale)
        reading.hard = self._hard(step, half, trace, backward=False)
        if not reading.hard and not half.ok:
            half, trace = self._lower_scale(step, half, trace)
            if not half.ok:
                reading.hard = self._hard(step, half, trace, backward=True)
        for op in trace.ops:
            reading.work += op.flops
            if op.flops and op.half:
                reading.half_work[op.site] = reading.half_work.get(op.site, 0) + op.flops
        reading.peaks = headroom.peaks(trace)
        if not reading.hard and ceiling is not None and (above := ceiling.first_above(trace)):
            reading.hard = [faults.from_peak(*above, ceiling.trend)]
        if silent and step.training and not reading.hard:
            self._silent(reading, half, trace)
        return reading

    def _half(self, step: Step, scale: float, keep_samples: bool = False) -> tuple[Pass, Tracer]:
        trace = self.replayer.tracer(keep_samples)
        return self.replayer.run(step, self.mode, scale, trace), trace

    def _twin_with_trace(self, step: Step, scale: float) -> tuple[Pass, Tracer]:
        if self._traced_twin is None or self._traced_twin[:2] != (step, scale):
            self._traced_twin = None
            self._traced_twin = step, scale, self.replayer.run(step, FP32, scale, self.replayer.tracer(True))
        twin = self._traced_twin[2]
        assert twin.trace is not None
        return twin, twin.trace

    def _hard(self, step: Step, half: Pass, trace: Tracer, backward: bool) -> list[Fault]:
        """An exception, or inf or NaN at a place where the twin makes none."""
        events = [e for e in trace.events if e.op.backward == backward and not (e.is_mask and half.forward_ok)]
        if not events and half.forward_ok and not backward:
            return []
        twin, twin_trace = self._twin_with_trace(step, MIN_SCALE if backward and self.mode.scales_loss else self.scale)
        intended = {(event.op.site, event.op.backward) for event in twin_trace.events}
        own: dict[object, Event] = {}
        for event in sorted(events, key=lambda event: event.is_mask):
            if (event.op.site, event.op.backward) not in intended and not (own and event.is_mask):
                own.setdefault((event.op.site.code, event.op.site.line), event)
        if half.error is not None and all(event.is_mask for event in own.values()):
            return [faults.from_exception(half, self.mode)]
        if not own and (backward or not half.forward_ok):  # fp32 has infinities there too, but survives them
            if not (origin := half.origin or next(iter(events), None)):
                return [faults.from_exception(half, self.mode)]
            own[None] = origin
        return [faults.from_event(event, half, twin, self.mode) for event in own.values()]

    def _lower_scale(self, step: Step, half: Pass, trace: Tracer) -> tuple[Pass, Tracer]:
        """A backward overflow that a lower loss scale removes is the scaler's business."""
        scale = self.scale
        while self.mode.scales_loss and not half.ok and scale > MIN_SCALE:
            scale = max(scale / SCALE_STRIDE, MIN_SCALE)
            half, trace = self._half(step, scale)
        if half.ok:
            self.scale = scale
        return half, trace

    def _raise_scale(self, step: Step, half: Pass, trace: Tracer) -> tuple[Pass, Tracer]:
        """Go back up to the scale at which the scaler would settle, before blaming underflow."""
        peak = max((op.peak for op in trace.ops if op.backward and op.half), default=0.0)
        room = 2.0 ** math.floor(math.log2(torch.finfo(torch.float16).max / peak)) if peak else math.inf
        scale = min(self.scale * room, INITIAL_SCALE)
        while scale > self.scale:
            higher, higher_trace = self._half(step, scale)
            if higher.ok:
                self.scale = scale
                return higher, higher_trace
            scale /= 4
        return half, trace

    def _silent(self, reading: Reading, half: Pass, trace: Tracer) -> None:
        step, twin = reading.step, self.twin(reading.step)
        rounds_integers = any(op.lost_integers for op in trace.ops)
        excess = self._excess(half, twin, trace, rounds_integers)
        if excess and self.mode.scales_loss and self.scale < INITIAL_SCALE:
            half, trace = self._raise_scale(step, half, trace)
            excess = self._excess(half, twin, trace, rounds_integers)
        reading.gap = max(gap for name, gap in self._gaps(half, twin).items() if not name.startswith("the gradient of"))
        if not excess:
            return
        clear = self._above_floor(step, excess)
        if not clear and all(name.startswith("the gradient of") for name in excess):
            return
        half, trace = self._half(step, self.scale, keep_samples=True)
        found = drifts(trace, self._twin_with_trace(step, self.scale)[1], half_dtype(self.mode))
        name = max(clear or excess, key=lambda name: (name == "the gradient", excess[name]))
        if name.startswith("the gradient of"):
            found = [drift for drift in found if drift.cause == "underflow" and drift.twin_peak > FAINTEST * self.scale]
        # A matching or a top-k that flips between near-equal scores trains just as well, and explains any
        # distance from the twin. Beside one, only a region that removes the distance proves a fault.
        if any(drift.cause == "tie" for drift in found) and not rounds_integers:
            clear = []
        found = [drift for drift in found if drift.cause != "tie"]
        if not found and not name.startswith("the gradient of") and clear:
            found = drifts(trace, self._twin_with_trace(step, self.scale)[1], half_dtype(self.mode), gradual=True)
        if found:
            detail = f"{name} is off by {excess[name]:.0%} from fp32's"
            term = name.removeprefix("the term ")
            if term in twin.terms:
                detail = f"{term} is {half.terms.get(term, 0.0):.4g}; in fp32 it is {twin.terms[term]:.4g}"
            reading.silent = faults.from_drift(found, half, twin, max(excess.values()), detail, self.mode)
            reading.clear, reading.jump = bool(clear), max(drift.error for drift in found[:3])
            reading.located = found[0].cause in ("arithmetic", "underflow") or rounds_integers

    def _excess(self, half: Pass, twin: Pass, trace: Tracer, strict: bool) -> dict[str, float]:
        """The measures in which `half` is past its absolute limit."""
        underflows = any(op.backward and op.underflows for op in trace.ops)
        limits = {"the gradient": GRADIENT_LIMIT, "the term": TERM_LIMIT}
        excess = {}
        for name, gap in self._gaps(half, twin).items():
            if name.startswith("the gradient of"):
                limit = PARAMETER_LIMIT if underflows else math.inf
            else:
                limit = limits["the term" if name.startswith("the term") else name] * (STRICTER if strict else 1)
            if gap > limit:
                excess[name] = gap
        return excess

    def _above_floor(self, step: Step, excess: dict[str, float]) -> list[str]:
        floors = self._floors.setdefault(step, [])
        clear = list(excess)
        for draw in range(FLOOR_DRAWS):
            if draw == len(floors):
                floors.append(
                    self._gaps(
                        self.replayer.run(self.replayer.disturbed(step, draw, torch.float32), FP32), self.twin(step)
                    )
                )
            clear = [name for name in clear if excess[name] > FLOORS * floors[draw].get(name, 0.0)]
            if not clear:
                break
        return clear

    def _gaps(self, other: Pass, twin: Pass) -> dict[str, float]:
        rig = self.replayer.rig
        major = MINOR_TERM * sum(map(abs, twin.terms.values()))
        gaps = {
            f"the term {name}": term_gap(other.terms.get(name, 0.0), value)
            for name, value in twin.terms.items()
            if abs(value) > major
        }
        distance = size = 0.0
        for name, grad in twin.grads.items():
            apart, length = (other.grads.get(name, 0 * grad) - grad).norm().item(), grad.norm().item()
            distance, size = math.hypot(distance, apart), math.hypot(size, length)
            if length > FAINTEST * math.sqrt(rig.parameters[name].numel()):
                gaps[f"the gradient of {name}"] = apart / length
        return {**gaps, "the gradient": distance / size if size else 0.0}
