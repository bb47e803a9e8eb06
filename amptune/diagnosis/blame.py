"""Choose the operator to blame for a precision fault, and say what happened to it."""

import math
from dataclasses import dataclass

import torch

from amptune.diagnosis.gaps import term_gap
from amptune.diagnosis.headroom import closeness
from amptune.diagnosis.step import StepResult
from amptune.diagnosis.trace.deviation import Deviation, ancestors, paired
from amptune.diagnosis.trace.sites import Site
from amptune.diagnosis.trace.tracer import NonFinite, Op, Tracer
from amptune.emulation.backend import half_dtype
from amptune.formats.modes import Mode
from amptune.runtime.compat import HALF_NAMES
from amptune.study.records import Finding

PRODUCERS = 4  # upstream places that are tried as regions too
WAY_BACK = 24  # operators, from the one that lost digits hurt to the one that lost them

_BESIDE = "beside another fault in the same step"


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
    remedy: str | None = None  # what to do about a fault that no region can reach
    values: tuple[str, str] | None = None  # what the operator gave in fp32, and in half precision
    rounded_at: Site | None = (
        None  # the line to name, where a value was rounded or stored before the blamed place used it
    )

    @property
    def site(self) -> Site:
        return self.suspects[0]

    def finding(self, **fields: object) -> Finding:
        known = {"kind": self.kind, "message": self.message, "operator": self.operator, "term": self.term}
        return Finding(**{**known, "values": self.values, **(self.rounded_at or self.site).describe(), **fields})


def for_nonfinite(origin: NonFinite, half: Traced, twin: Traced, mode: Mode, alone: bool) -> Blame:
    """An operator made inf or NaN where the twin's did not. It is `alone` if no other line did."""
    op, dtype = origin.op, _half_type(origin.op, mode)
    name, limit = HALF_NAMES[dtype], torch.finfo(dtype).max
    term, effect = _effect(half.result, twin.result) if alone else _own_effect(origin, half, twin.result)
    if op.backward:
        effect = "so no loss scale gives finite gradients" if mode.scales_loss else "so the gradient is not finite"
    lost = next((o for o in (op, *ancestors(op)) if o.lost_constant is not None), None)
    blamed, what, stored_at = op, _what(op), None
    pole = -1 if op.name == "log1p" else 0
    if (origin.pole or origin.nan) and lost is not None and lost.lost_constant is not None:
        kind, blamed = "underflow", lost
        message = (
            f"{lost.lost_constant:.9g} rounds to {round(lost.lost_constant)} in {name} and {what} is handed a {pole}"
        )
    elif origin.pole:
        kind, message = ("underflow", f"a value that is not 0 in fp32 rounds to 0 in {name} and {what} is handed a 0")
    elif (size := _size(origin, twin.trace)) > 0.99 * limit or not origin.nan:
        kind = "overflow"
        value = f"{size:.6g}" if size > 0.99 * limit else f"the result of {what}"
        message = f"{value} does not fit {name} (max {limit:.6g})" + (" in backward" if op.backward else "")
        if op.stored_by is not None and op.site.code is not None:
            stored_at, used = op.stored_by.site, op.site.describe()
            message = f"this keeps a value for the next step, and there at {used['file']}:{used['line']} {message}"
    else:
        kind, message = ("lost-mantissa", f"after rounding to {name}, {what} gets a value for which it gives NaN")
    remedy = _remedy(blamed, twin.trace)
    values = f"{_size(origin, twin.trace):.6g}", "nan" if origin.nan else "-inf" if origin.negative_only else "inf"
    return Blame(
        kind, f"{message}, {effect}", blamed.called, _suspects(blamed, op), term, None, remedy, values, stored_at
    )


def for_exception(half: Traced, mode: Mode) -> Blame:
    op = half.trace.raised_in
    site = op.site if op is not None and op.backward else half.result.error_site
    kind = "overflow" if "overflow" in str(half.result.error).lower() else "refused-operator"
    message = f"in {mode.name.rpartition('-')[2]} {half.result.symptom()}; " + (
        "in fp32 it runs" if mode.half else "without the half types that the code asks for it runs"
    )
    nearby = [op] if op else [o for o in half.trace.ops[-8:] if o.half][-1:]
    suspects = tuple(dict.fromkeys((site, *_suspects(*nearby))))
    return Blame(kind, message, op.called if op else None, suspects, values=("runs", "raises"))


def for_deviation(found: list[Deviation], half: Traced, twin: Traced, error: float, detail: str, mode: Mode) -> Blame:
    """A finite step that disagrees with its twin. `found` is not empty."""
    first, dtype = found[0], _half_type(found[0].op, mode)
    near, name = [first.op, *ancestors(first.op)], HALF_NAMES[dtype]
    term, _ = _effect(half.result, twin.result)
    kind, blamed, remedy, rounded_at = "lost-mantissa", first.op, None, None
    if first.cause == "underflow":
        kind, smallest = "underflow", torch.finfo(dtype).tiny
        what = "gradients" if first.op.backward else "values"
        message = f"{what} of at most {first.twin_peak:.3g} are too small for {name} (under {smallest:.3g})"
        if first.twin_peak > smallest:  # a saturated activation, whose slope rounds to 0
            message = f"{what} of up to {first.twin_peak:.3g} become 0 in {name}"
        message += " at the highest loss scale that works" if first.op.backward and mode.scales_loss else ""
    elif first.op.atomic:
        message = f"{_what(first.op)} adds in {name}, one term at a time, and its sums end {first.error:.0%} off"
    elif lost := next((op for op in near if op.lost_integers), None):
        blamed, size = lost, max(op.peak for op in (lost, *lost.parents))
        message = f"whole numbers up to {size:.6g} round to multiples of {_spacing(size, dtype):g} in {name}"
    elif lost := next((op for op in near if op.lost_constant is not None), None):
        kind, blamed = "underflow", lost
        message = f"{lost.lost_constant:.9g} rounds to {round(lost.lost_constant or 0)} in {name}"
    elif table := next((op for op in near[:8] if op.table), None):
        blamed = next(op for op in near if table in op.parents)
        message = f"the buffer {table.table} is rounded to {name} with the model, and then {_what(first.op)} is off by "
        message += f"{first.error:.0%}"
        remedy = f"keep {table.table} in fp32: build it again after the cast, or use autocast (precision fp16 or bf16)"
    else:
        size = max((op.peak for op in near[:6] if op.half), default=0.0)
        how = "gives other whole numbers than fp32's" if first.cause == "choice" else f"is off by {first.error:.0%}"
        message = f"{_what(first.op)} {how} in {name}"
        message += f", whose values near {size:.4g} are {_spacing(size, dtype):.3g} apart" if size else ""
        if (source := _rounder(first.op)) is not None:
            rounded_at, hurt = source.site, first.op.site.describe()
            message = (
                f"{source.called} rounds values near {source.peak:.4g} to {name}, where they are "
                f"{_spacing(source.peak, dtype):.3g} apart. "
                f"At {hurt['file']}:{hurt['line']} {_what(first.op)} then {how}"
            )
    ops = [blamed, *(deviation.op for deviation in found[:3])]
    if first.op.backward:  # the largest gradient is what holds the loss scale down
        ops += sorted((op for op in half.trace.ops if op.backward and op.half), key=lambda op: -op.peak)[:1]
    remedy = remedy or _remedy(blamed, twin.trace)
    values = _furthest_apart(first.op, paired(half.trace, twin.trace).get(first.op))
    return Blame(
        kind, f"{message}, so {detail}", blamed.called, _suspects(*ops), term, error, remedy, values, rounded_at
    )


def _rounder(hurt: Op) -> Op | None:
    """The operator on another line that rounded what `hurt` then magnifies, if its own line did not.

    The largest half value has the coarsest steps. It is followed back to where it became that large, or half.
    """
    if hurt.backward:
        return None
    source, feeding = None, list(hurt.parents)
    for _ in range(WAY_BACK):
        largest = max(
            (op for op in feeding if op.after_half and op.dtype.is_floating_point), key=lambda op: op.peak, default=None
        )
        if largest is None or (source is not None and not (largest.half and 2 * largest.peak > source.peak)):
            break
        source, feeding = largest if largest.half else None, [] if largest.flops else largest.parents
    if source is None or source.site.code is None or hurt.site.code is None or _same_line(source, hurt):
        return None
    return source


def _furthest_apart(op: Op, twin: Op | None) -> tuple[str, str] | None:
    if twin is None or op.sample is None or twin.sample is None or op.shape != twin.shape or not len(op.sample):
        return None
    at = (op.sample - twin.sample).abs().nan_to_num(0.0, 0.0).argmax()
    return f"{twin.sample[at]:.6g}", f"{op.sample[at]:.6g}"


def for_scaling(scaled: Tracer, plain: Tracer, scale: float, error: float, detail: str) -> Blame | None:
    """Two fp32 runs that differ only in their loss scale: blame the user's operator that did not pass the scale on."""
    partners = paired(scaled, plain)

    def carries_scale(op: Op) -> bool:
        return op in partners and math.isclose(op.peak, scale * partners[op].peak, rel_tol=1e-3)

    lost = [op for op in scaled.ops if op.hook and op.dtype.is_floating_point and not carries_scale(op)]
    changed = (op for op in lost if any(p.shape == op.shape and p.peak and carries_scale(p) for p in op.parents))
    if (op := next(changed, None) or next(iter(lost), None)) is None:
        return None
    message = f"{op.called} works on gradients that still carry the loss scale ({scale:g}), so {detail}"
    remedy = "do this after the scaler's unscale_ (in a Task, as `clip`), or use bf16, which needs no loss scale"
    return Blame("scaled-gradient", message, op.called, (op.hook or op.site,), error=error, remedy=remedy)


def for_cached_cast(casts: dict[str, Op]) -> Blame:
    """`casts` has, by a weight's name, its half copy that was made under `no_grad` and then trained through."""
    name, op = next(iter(casts.items()))
    weights = f"{name} and {len(casts) - 1} more" if len(casts) > 1 else name
    message = (
        f"this is the first use of {weights}, and it is under no_grad; autocast caches the half copy, "
        "so later uses in the same autocast block pass no gradient back"
    )
    remedy = "call torch.clear_autocast_cache() after the no_grad block"
    return Blame("lost-gradient", message, op.called, (op.site,), remedy=remedy)


def for_peak(op: Op, value: float, trend: str) -> Blame:
    return Blame("headroom", closeness(value) + trend, op.called, _suspects(op))


def _what(op: Op) -> str:
    return f"the gradient of {op.called}" if op.backward and not op.hook else op.called


def _remedy(op: Op, twin: Tracer) -> str | None:
    """Autocast makes no cast in the twin, so one that is asked for there too is written in the code."""
    if op.asks_for_half and op.called == "the cast" and any(o.asks_for_half and o.site is op.site for o in twin.ops):
        return "this line casts to half precision whatever autocast does: remove the cast"
    return None


def _own_effect(origin: NonFinite, half: Traced, twin: StepResult) -> tuple[str | None, str]:
    """Of several overflows in one step, only that which reached the outcome claims it."""
    if half.result.error is not None or (not half.result.bad_term and half.result.bad_buffer):
        last = next((op.origin for op in reversed(half.trace.ops) if op.origin and not op.origin.is_mask), None)
        return _effect(half.result, twin) if last and _same_line(last.op, origin.op) else (None, _BESIDE)

    def reached(writer: Op) -> bool:
        causes = [writer.origin.op] if writer.origin else ancestors(writer, len(half.trace.ops))
        return any(_same_line(op, origin.op) and not op.finite for op in causes)

    own = {name: value for name, value in twin.terms.items() if (op := half.result.writers.get(name)) and reached(op)}
    term, effect = _effect(half.result, StepResult(terms=own))
    return (term, effect) if term else (None, _BESIDE)


def _same_line(one: Op, other: Op) -> bool:
    return (one.site.code, one.site.line) == (other.site.code, other.site.line)


def _suspects(*ops: Op) -> tuple[Site, ...]:
    """These operators' places, then those that handed them half values: an fp32 input can be cure enough."""
    sites = dict.fromkeys(op.site for op in ops)
    upstream = dict.fromkeys(
        a.site for op in ops[:2] for a in ancestors(op) if a.half and a.site not in sites and not a.table
    )
    distinct = {site.scopes[:1]: site for site in reversed(upstream)}
    return (*sites, *[site for site in upstream if site in distinct.values()][:PRODUCERS])


def _effect(half: StepResult, twin: StepResult) -> tuple[str | None, str]:
    """The loss term that suffers most, and a clause that says how."""
    if half.error is not None or (half.bad_buffer is not None and half.bad_term is None):
        return None, f"and then {half.symptom()}"
    if not twin.terms and half.compared == "update":
        return None, "inside the optimizer's own step"
    gaps = {name: term_gap(half.terms.get(name, 0.0), value) for name, value in twin.terms.items()}
    term = max(gaps, key=lambda name: gaps[name], default=None)
    if term is None or gaps[term] < 0.02:
        return None, "though the loss barely shows it"
    return term, f"so {term} is {half.terms.get(term, 0.0):.4g}; in fp32 it is {twin.terms[term]:.4g}"


def _size(origin: NonFinite, twin: Tracer) -> float:
    """How large the value that overflowed really is."""
    if origin.op.name in ("_to_copy", "copy") or origin.input_peak > torch.finfo(origin.op.dtype).max:
        return origin.input_peak
    key = (origin.op.site, origin.op.name, origin.op.backward)
    return max((op.peak for op in twin.ops if (op.site, op.name, op.backward) == key), default=0.0)


def _half_type(op: Op, mode: Mode) -> torch.dtype:
    """The type that did the damage. A `.half()` in the code makes that fp16 in any mode."""
    usual = half_dtype(mode) if mode.half else torch.float16
    return next((near.dtype for near in (op, *ancestors(op, 8)) if near.half), usual)


def _spacing(size: float, dtype: torch.dtype) -> float:
    return float(2.0 ** math.floor(math.log2(max(size * 0.999, 1e-30))) * torch.finfo(dtype).eps)
