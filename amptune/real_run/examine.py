"""Find out why a step of the real run went wrong, or is about to."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from amptune.diagnosis.causes import workload_fault
from amptune.diagnosis.cure.search import Cure, under_limit
from amptune.diagnosis.headroom import PeakLimit
from amptune.diagnosis.probe import probe
from amptune.diagnosis.step import Regions, Replay
from amptune.diagnosis.twin import Twins
from amptune.errors import AmptuneError
from amptune.formats.modes import FP32
from amptune.real_run.replay.live_run import RunStep
from amptune.real_run.symptoms import Losses
from amptune.runtime.bad_step import Symptom
from amptune.runtime.compat import first_nonfinite
from amptune.study.records import Finding

# Where ranks differ, the first of these counts. "own" is a failure of amptune's.
CAUSES = ("precision", "diverged", "sample", "code", "scaler", "unknown", "own", "none")


@dataclass(frozen=True)
class Cause:
    kind: Literal["precision", "diverged", "sample", "code", "scaler", "unknown", "own", "none"]
    findings: tuple[Finding, ...] = ()
    regions: Regions = ()  # that were seen to cure it
    note: str = ""
    limit: float | None = None  # that its values are to stay under, if it has not failed yet


def of_bad_step(step: RunStep, symptom: Symptom | None, losses: Losses) -> Cause:
    """With no `symptom` the script has left the step by itself."""
    twins = Twins(replace(step.live.mode, unscaled=symptom is not None and symptom.kind == "gradient"))
    failing = (one for one in _guesses(step) if not one.run(Replay(twins.mode, loss_scale=_lowest(step, twins))).ok)
    if (found := next(failing, None)) is None:
        return Cause("unknown" if symptom else "none", note="it passes when it is taken again")
    twin = twins.of(found)
    total = sum(map(abs, twin.terms.values()))
    if first_nonfinite({name: weight.detach() for name, weight in step.live.parameters.items()}) is not None:
        return _diverged(found, "the weights are no longer finite")
    if losses.exploded(total if twin.forward_ok else float("inf")):
        return _diverged(found, f"the loss had risen from {losses.first:.4g} to {losses.last:.4g}")
    if twin.ok:
        return _of_precision(probe([found], twins, silent=False).cure, twins) or Cause(
            "unknown", note="in fp32 it passes, and no operator could be blamed"
        )
    if twin.error is not None and symptom is not None and symptom.kind != "exception":
        raise AmptuneError(f"the step ran, and taken again it raises {twin.error}")
    if step.live.began_with_infinities():
        return Cause("unknown", note="a half-precision value had overflowed before the step's first model call")
    return _in_fp32_too(found)


def of_forward_pass(step: RunStep, symptom: Symptom, losses: Losses) -> Cause:
    """For a sharded model whose loss is finite. An overflow on the way may still be what has spoilt the gradients."""
    cause = of_large_values(step, PeakLimit(math.inf, frozenset()), losses)
    if cause.regions or symptom.kind == "zero":
        return cause
    return Cause("unknown", note="its forward pass shows no cause, and a sharded model's backward pass is not replayed")


def of_dead_term(step: RunStep, term: str) -> Cause:
    """A hinge loss may rightly reach 0, and then does so in fp32 too."""
    twins = Twins(step.live.mode)
    if not twins.of(step).terms.get(term):
        return Cause("none")
    return _of_precision(probe([step], twins).cure, twins) or Cause("none")


def of_large_values(step: RunStep, limit: PeakLimit, losses: Losses) -> Cause:
    twins = Twins(step.live.mode)
    if not twins.of(step).ok or losses.exploded(sum(map(abs, twins.of(step).terms.values()))):
        return Cause("none")  # a region must not hide a divergence
    cause = _of_precision(under_limit(Cure(), step, limit, twins), twins)
    if cause is None or not cause.regions:
        return Cause("none")  # nothing has gone wrong yet
    return replace(cause, limit=limit.value) if cause.findings[0].kind == "headroom" else cause


def _guesses(step: RunStep) -> list[RunStep]:
    """Its first statement may have drawn random numbers before it called the model."""
    return [step, replace(step, start=replace(step.start, random=step.live.began.earlier_random))]


def _lowest(step: RunStep, twins: Twins) -> float:
    """An overflow that a lower loss scale removes is no fault, unless the scale has collapsed already."""
    return min(step.live.scale, 1.0) if twins.mode.scales_loss else 1.0


def _of_precision(cure: Cure, twins: Twins) -> Cause | None:
    """A cure that a search finds too costly is still better than the end of the run."""
    findings = [finding.model_copy(update={"precision": twins.mode.name}) for finding in cure.findings(twins.mode)]
    if not findings:
        return None
    if cure.costly is None:
        return Cause("code", tuple(findings)) if cure.incurable else Cause("precision", tuple(findings), cure.regions)
    regions, share = cure.costly
    advice = f"cured by keeping {' and '.join(map(str, regions))} in fp32, which leaves {share:.0%} of the work in half"
    return Cause("precision", (findings[0].model_copy(update={"advice": advice}),), regions)


def _in_fp32_too(step: RunStep) -> Cause:
    passing = next(([half] for half in step.halves() if half.run(Replay(FP32)).ok), [])
    if (finding := workload_fault(step, passing)) is None:
        return Cause("unknown", note="in fp32 it fails once, and then passes")
    return Cause("sample" if passing else "code", (finding,))


def _diverged(step: RunStep, how: str) -> Cause:
    twin = step.run(Replay(FP32))
    in_fp32 = f"the loss is {sum(twin.terms.values()):.4g}" if twin.ok else twin.symptom()
    message = f"{how}, and in fp32 {in_fp32}"
    advice = "lower the learning rate, and go on from an earlier checkpoint"
    return Cause("diverged", (Finding(kind="divergence", message=message, advice=advice, step=step.number),))
