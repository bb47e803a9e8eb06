"""The checks that only a loop of the user's needs. Each passes at once where the loop is amptune's."""

from amptune.diagnosis.causes import does_not_repeat
from amptune.diagnosis.step import Replay
from amptune.study.plan import ORDINARY_PROBES
from amptune.training.script.training import ScriptTraining
from amptune.trial import explain
from amptune.trial.checks import engine_settings, loop_mistakes
from amptune.trial.explain import Ending
from amptune.trial.probes import Probes


def can_be_judged(probes: Probes) -> Ending | None:
    """The precision must have reached the loop, its steps must repeat, and it must handle the loss scale rightly."""
    training = probes.training
    if not isinstance(training, ScriptTraining):
        return None
    if training.mode.half and probes.measured.get("half_share") == 0 and not training.settings.fp32:
        where = "does it switch autocast off?" if training.backend.emulated else "does it put its model on the GPU?"
        return explain.no_evidence(f"no operator of the script ran in {training.mode.name}: {where}")
    steps = probes.first_steps[:ORDINARY_PROBES]
    mistake = scaling_mistake(probes)  # first, since its replays may show that the steps repeat
    twins = probes.twins
    checked = steps[: 2 if training.follower.own_scaler and not training.has_masters else 1]
    if odd := next((step for step in checked if twins.of(step).ok and not twins.repeats(step)), None):
        return Ending("untested", does_not_repeat(odd))
    if training.mode.unscaled and probes.plan.probe:
        if finding := loop_mistakes.missing_scaler(training, steps, probes.twins):
            return Ending("diverged", finding)
    return mistake


def scaling_mistake(probes: Probes, error: BaseException | None = None) -> Ending | None:
    """`error` is one that the loop has just raised."""
    training = probes.training
    if not isinstance(training, ScriptTraining) or training.follower.own_scaler is None:
        return None
    steps = probes.first_steps[:2]
    if training.has_masters:  # the loop is then DeepSpeed's
        finding = engine_settings.loss_scale(training, steps)
        return Ending("diverged", finding) if finding else None
    for step in steps:
        if finding := loop_mistakes.scaling_mistake(training, step, probes.twins):
            return Ending("diverged", finding)
    if not (training.mode.scales_loss and probes.twins.of(steps[0]).ok):
        return None
    finding = loop_mistakes.unskipped_overflow(training, steps[0])
    if finding is None or (finding.severity == "warning" and not steps[0].run(Replay(training.mode)).forward_ok):
        return None  # it raises at any scale
    if finding.severity == "fault" or (error is not None and type(error).__name__ in finding.message):
        return Ending("diverged", finding.model_copy(update={"severity": "fault"}))
    probes.warnings[finding.kind] = finding
    return None


def warn_of_skipped_steps(probes: Probes) -> None:
    training = probes.training
    if isinstance(training, ScriptTraining) and training.follower.own_scaler and training.mode.scales_loss:
        if training.has_masters:
            return
        with training.checking("what the loop does after a step that the scaler skips"):
            for warning in loop_mistakes.moves_on_a_skipped_step(training, probes.first_steps[0]):
                probes.warnings[warning.message] = warning
