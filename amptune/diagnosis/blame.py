"""Choose the operator to blame for a precision fault, and say what happened to it."""

import math
from dataclasses import dataclass

import torch

from amptune.diagnosis.headroom import closeness
from amptune.diagnosis.step import StepResult
from amptune.diagnosis.trace.deviation import Deviation, ancestors
from amptune.diagnosis.trace.sites import Site
from amptune.diagnosis.trace.tracer import NonFinite, Op, Tracer
from amptune.emulation.backend import half_dtype
from amptune.formats.modes import Mode
from amptune.study.records import Finding

PRODUCERS = 4  # upstream places that are tried as regions too


@dataclass(frozen=True)
class Traced:
    """A step's result, with the trace of how it came about."""

    result: StepResult
    trace: Tracer


@dataclass(frozen=True)
class Blame:
    """A precision fault, with the places where a region may cure it. It becomes a `Finding` once that is known."""

    kind: str
    message: str
    operator: str | None
    suspects: tuple[Site, ...]  # the blamed place first
    term: str | None = None
    error: float | None = None  # a silent fault's distance from the twin

    @property
    def site(self) -> Site:
        return self.suspects[0]

    def finding(self, **fields: object) -> Finding:
        known = {"kind": self.kind, "message": self.message, "operator": self.operator, "term": self.term}
        return Finding(**{**known, **self.site.describe(), **fields})


def for_nonfinite(origin: NonFinite, half: Traced, twin: Traced, mode: Mode) -> Blame:
    """An operator made inf or NaN where the twin's did not."""
    op, name = origin.op, _type_name(mode)
    term, effect = _effect(half.result, twin.result)
    if op.backward:
        effect = "so no loss scale gives finite gradients" if mode.scales_loss else "so the gradient is not finite"
    what = f"the gradient ({op.name})" if op.backward else op.name
    lost = next((o for o in (op, *ancestors(op)) if o.lost_constant is not None), None)
    blamed = op
    if (origin.pole or origin.nan) and lost is not None and lost.lost_constant is not None:
        kind, blamed = "underflow", lost
        message = f"{lost.lost_constant:.9g} rounds to {round(lost.lost_constant)} in {name} and {what} is handed a 0"
    elif origin.pole:
        kind, message = ("underflow", f"a value that is not 0 in fp32 rounds to 0 in {name} and {what} is handed a 0")
    elif (size := _size(origin, twin.trace)) > 0.99 * _limit(mode) or not origin.nan:
        kind = "overflow"
        value = f"{size:.6g}" if size > 0.99 * _limit(mode) else f"the result of {what}"
        message = f"{value} does not fit {name} (max {_limit(mode):.6g})" + (" in backward" if op.backward else "")
    else:
        kind, message = ("lost-mantissa", f"after rounding to {name}, {what} gets a value for which it gives NaN")
    return Blame(kind, f"{message}, {effect}", blamed.name, _suspects(blamed, op), term)


def for_exception(half: Traced, mode: Mode) -> Blame:
    op = half.trace.raised_in
    site = op.site if op is not None and op.backward else half.result.error_site
    kind = "overflow" if "overflow" in str(half.result.error).lower() else "refused-operator"
    message = f"in {_type_name(mode)} {half.result.symptom()}; in fp32 it runs"
    nearby = [op] if op else [o for o in half.trace.ops[-8:] if o.half][-1:]
    return Blame(kind, message, op.name if op else None, tuple(dict.fromkeys((site, *_suspects(*nearby)))))


def for_deviation(
    found: list[Deviation], half: Traced, twin: StepResult, error: float, detail: str, mode: Mode
) -> Blame:
    """A finite step that disagrees with its twin. `found` is not empty."""
    first, name = found[0], _type_name(mode)
    near = [first.op, *ancestors(first.op)]
    term, _ = _effect(half.result, twin)
    if first.cause == "underflow":
        kind, blamed = "underflow", first.op
        smallest = torch.finfo(half_dtype(mode)).tiny
        what = "gradients" if first.op.backward else "values"
        message = f"{what} of at most {first.twin_peak:.3g} are too small for {name} (under {smallest:.3g})"
        if first.twin_peak > smallest:  # a saturated activation, whose slope rounds to 0
            message = f"{what} of up to {first.twin_peak:.3g} become 0 in {name}"
        message += " at the highest loss scale that works" if first.op.backward and mode.scales_loss else ""
    elif lost := next((op for op in near if op.lost_integers), None):
        kind, blamed = "lost-mantissa", lost
        size = max(op.peak for op in (lost, *lost.parents))
        message = f"whole numbers up to {size:.6g} round to multiples of {_spacing(size, mode):g} in {name}"
    elif lost := next((op for op in near if op.lost_constant is not None), None):
        kind, blamed = "underflow", lost
        message = f"{lost.lost_constant:.9g} rounds to {round(lost.lost_constant or 0)} in {name}"
    else:
        kind, blamed = "lost-mantissa", first.op
        size = max((op.peak for op in near[:6] if op.half), default=0.0)
        message = f"{first.op.name} is off by {first.error:.0%} in {name}"
        message += f", whose values near {size:.4g} are {_spacing(size, mode):.3g} apart" if size else ""
    ops = [blamed, *(deviation.op for deviation in found[:3])]
    if first.op.backward:  # the largest gradient is what holds the loss scale down
        ops += sorted((op for op in half.trace.ops if op.backward and op.half), key=lambda op: -op.peak)[:1]
    return Blame(kind, f"{message}, so {detail}", blamed.name, _suspects(*ops), term, error)


def for_peak(op: Op, value: float, trend: str) -> Blame:
    return Blame("headroom", closeness(value) + trend, op.name, _suspects(op))


def _suspects(*ops: Op) -> tuple[Site, ...]:
    """These operators' places, then those that handed them half values: an fp32 input can be cure enough."""
    sites = dict.fromkeys(op.site for op in ops)
    upstream = dict.fromkeys(a.site for op in ops[:2] for a in ancestors(op) if a.half and a.site not in sites)
    distinct = {site.scopes[:1]: site for site in reversed(upstream)}
    return (*sites, *[site for site in upstream if site in distinct.values()][:PRODUCERS])


def _effect(half: StepResult, twin: StepResult) -> tuple[str | None, str]:
    """The loss term that suffers most, and a clause that says how."""
    if half.error is not None or (half.bad_buffer is not None and half.bad_term is None):
        return None, f"and then {half.symptom()}"
    gaps = {name: term_gap(half.terms.get(name, 0.0), value) for name, value in twin.terms.items()}
    term = max(gaps, key=lambda name: gaps[name], default=None)
    if term is None or gaps[term] < 0.02:
        return None, "though the loss barely shows it"
    return term, f"so {term} is {half.terms.get(term, 0.0):.4g}; in fp32 it is {twin.terms[term]:.4g}"


def term_gap(value: float, reference: float) -> float:
    if not math.isfinite(value):
        return math.inf
    return abs(value - reference) / max(abs(reference), 1e-30)


def _size(origin: NonFinite, twin: Tracer) -> float:
    """How large the value that overflowed really is."""
    if origin.op.name in ("_to_copy", "copy") or origin.input_peak > torch.finfo(origin.op.dtype).max:
        return origin.input_peak
    key = (origin.op.site, origin.op.name, origin.op.backward)
    return max((op.peak for op in twin.ops if (op.site, op.name, op.backward) == key), default=0.0)


def _type_name(mode: Mode) -> str:
    return mode.name.removeprefix("pure-")


def _limit(mode: Mode) -> float:
    return torch.finfo(half_dtype(mode)).max


def _spacing(size: float, mode: Mode) -> float:
    return float(2.0 ** math.floor(math.log2(max(size * 0.999, 1e-30))) * torch.finfo(half_dtype(mode)).eps)
