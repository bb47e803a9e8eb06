"""The mistakes of a script's own loop. They are judged by what reaches the optimizer, and then traced to a line."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.optim.lr_scheduler import CosineAnnealingWarmRestarts, LRScheduler, SequentialLR

from amptune.diagnosis import gaps
from amptune.diagnosis.gaps import Quantity
from amptune.diagnosis.step import Replay
from amptune.diagnosis.trace.sites import NOWHERE, Site
from amptune.diagnosis.twin import Twins
from amptune.errors import AmptuneError, in_a_line
from amptune.formats.modes import FP32, INITIAL_SCALE, MODES
from amptune.runtime.compat import OperatorMode, first_nonfinite, in_backward, is_out_of_memory, tensors_in
from amptune.runtime.monkeypatch import MonkeyPatches
from amptune.study.records import Finding
from amptune.training.script.replay.one_pass import Pass
from amptune.training.script.replay.scalers import ScriptScaler
from amptune.training.script.training import ScriptTraining
from amptune.training.training import BatchStep

SAME = 0.05  # a loss scale is a power of two, and changes nothing in fp32
OVERFLOWING_SCALE = 2.0**64
_REDUCTIONS = ("norm", "sum", "max", "min", "mean")


def scaling_mistake(training: ScriptTraining, step: BatchStep, twins: Twins) -> Finding | None:
    """In fp32 the optimizer gets the same gradients at any loss scale, unless the loop mishandles the scale."""
    plain, scaled = twins.of(step), step.run(Replay(FP32, loss_scale=INITIAL_SCALE))
    apart = gaps.between(step, scaled, plain) if plain.ok and scaled.ok else {}
    off = {
        what: gap
        for what, gap in apart.items()
        if not what.term and gap > (gaps.GRADIENT_LIMIT if what.parameter else SAME)
    }
    if not off:
        twins.note_agreement(step, scaled)
        return None
    if twins.noise(step) != {}:
        return None
    worst = Quantity() if Quantity() in off else max(off, key=lambda what: off[what])
    effect = f"so at a loss scale of {INITIAL_SCALE:g} {gaps.describe(worst, off[worst], scaled, plain)}"
    replay, watch = _watched(training, step, _GradientWrites, "gradients")
    names = [name for name, _ in replay.events]
    if "backward" in names:
        message, site = (
            f"this backward pass is not scaled, yet the scaler unscales its gradients, {effect}",
            replay.events[names.index("backward")][1],
        )
        return _finding("unscaled-backward", site, message, "call backward on scaler.scale(loss) here too")
    if watch.site is not None:
        message = f"this line changes gradients that still carry the loss scale, {effect}"
        return _finding("scaled-gradient", watch.site, message, "call scaler.unscale_(optimizer) before it")
    for (before, _), (name, site) in zip(replay.events, replay.events[1:]):
        if (before, name) == ("scaled backward", "step"):
            message = f"the optimizer steps on gradients that still carry the loss scale, {effect}"
            return _finding("scaled-gradient", site, message, "use scaler.step(optimizer), and then scaler.update()")
    for (before, _), (name, site), earlier in zip(replay.events, replay.events[1:], ["", *names]):
        if before == "unscale" and name == "scaled backward" and earlier != "step":
            message = f"this adds scaled gradients to ones that were already unscaled, {effect}"
            return _finding("scaled-gradient", site, message, "call scaler.unscale_ only after the last backward pass")
    return None  # in a hook, which the comparison with the twin finds


def unskipped_overflow(training: ScriptTraining, step: BatchStep) -> Finding | None:
    """A scaler raises its scale until the gradients overflow, so every long run has such steps. Here is one.

    A loop that raises over it gets only a warning, since a short run may never get there.
    """
    mode, use = training.mode, training.follower.scaler_use
    with training.visit(step.start, mode), training.activations.kept(), training.backend.arithmetic(mode):
        replay = training.new_pass(step.load(), until="end")
        replay.scaler = scaler = ScriptScaler(OVERFLOWING_SCALE)
        try:
            training.run(replay, mode)
        except Exception as error:
            if is_out_of_memory(error) or isinstance(error, AmptuneError):
                raise
            site = training.sites.of_error(error)
            from_autograd = bool(replay.events) and replay.events[-1][1].line == site.line
            message = (
                f"when the gradients overflow, as they do now and then under a scaler, this leads to {in_a_line(error)}"
            )
            site = use.anomaly_at if from_autograd and use.anomaly_at is not NOWHERE else site
            advice = "leave such a step to the scaler, which skips it"
            return _finding("unskipped-overflow", site, message, advice, severity="warning") if replay.events else None
    if first_nonfinite(replay.gradients) is not None:
        site = next(site for name, site in reversed(replay.events) if name == "step")
        message = "when the gradients overflow, as they do now and then under a scaler, this still updates the weights"
        return _finding("unskipped-overflow", site, message, "let scaler.step(optimizer) make the only update")
    return use.missing_update() if scaler.awaits_update and use.has_updated and not use.unscaled else None


def missing_scaler(training: ScriptTraining, steps: Sequence[BatchStep], twins: Twins) -> Finding | None:
    """fp16 without a loss scaler is a mistake only where gradients underflow that a scaler would have kept."""
    with_scaler = Twins(MODES["fp16"])
    for step in steps:
        plain = twins.compare(step)
        if not (plain.silent and plain.clear):
            continue
        scaled = with_scaler.compare(step)
        if not scaled.hard and scaled.distance(plain.parameter, False) < plain.distance(plain.parameter, False) / 2:
            replay, _ = _watched(training, step, _GradientWrites, "losses")
            message = f"fp16 runs without a loss scaler here: {plain.silent.message}"
            return _finding(
                "no-scaler", replay.events[0][1], message, "scale the loss with torch.amp.GradScaler, or use bf16"
            )
    return None


def moves_on_a_skipped_step(training: ScriptTraining, step: BatchStep) -> list[Finding]:
    """What goes on after the scaler has skipped the optimizer. Run it last: a moving average may stay moved."""
    _, watch = _watched(training, step, _AfterSkip, "end")
    advice = "do this only if the step was taken: it was if scaler.get_scale() has not fallen"
    return [
        _finding(
            "skipped-step", site, f"when the scaler skips a step, this still moves {what}", advice, severity="warning"
        )
        for what, site in watch.moved.items()
    ]


def _finding(kind: str, site: Site, message: str, advice: str, **fields: Any) -> Finding:
    return Finding(kind=kind, message=message, advice=advice, **fields, **site.describe())


def _watched(training: ScriptTraining, step: BatchStep, watcher: Any, until: Any) -> tuple[Pass, Any]:
    with training.visit(step.start, FP32), training.activations.kept():
        replay = training.new_pass(step.load(), INITIAL_SCALE, until)
        with training.backend.arithmetic(FP32), watcher(training, replay) as watch:
            training.run(replay, FP32)
    return replay, watch


class _GradientWrites(OperatorMode):
    """Finds the first line that changes a gradient between a scaled backward pass and the unscaling."""

    def __init__(self, training: ScriptTraining, replay: Pass) -> None:
        super().__init__()
        self.training, self.replay = training, replay
        self.site: Site | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.site is None and self.replay.still_scaled and not in_backward() and not func.is_view:
            grads = {
                p.grad.data_ptr()
                for p in self.training.parameters.values()
                if p.grad is not None and not p.grad.is_sparse
            }
            if any(not t.is_sparse and t.data_ptr() in grads for t in tensors_in(args[:1])):
                # One that makes a whole new tensor of a gradient is taken to be replacing it.
                is_change = func._schema.is_mutable or not any(
                    word in func.__name__ for word in (*_REDUCTIONS, "is", "ne")
                )
                self.site = self.training.sites.here() if is_change else None
        return func(*args, **(kwargs or {}))


class _AfterSkip(OperatorMode):
    """Has the replay's scaler act as after an overflow, and notes the lines that then move a rate or copy a weight."""

    def __init__(self, training: ScriptTraining, replay: Pass) -> None:
        super().__init__()
        self.training, self.replay = training, replay
        self.moved: dict[str, Site] = {}
        self._weights = {p.data_ptr() for p in training.follower.trained()}
        self._skipped = False
        vars(replay.scaler)["step"] = self._skip

    def __enter__(self) -> "_AfterSkip":
        self._patches = MonkeyPatches("a scheduler's step after a skipped update is noticed")
        for kind in (LRScheduler, SequentialLR, CosineAnnealingWarmRestarts):
            self._patches.wrap(kind, "step", self._scheduler_steps)
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:  # type: ignore[override]
        super().__exit__(*exception)
        self._patches.undo()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (
            self._skipped
            and self.training.follower.at_top()
            and any(word in func.__name__ for word in ("add", "lerp", "mul", "sub"))
        ):
            if any(not t.is_sparse and t.data_ptr() in self._weights for t in tensors_in(args)):
                self.moved.setdefault("an average of the weights", self.training.sites.here())
        return func(*args, **(kwargs or {}))

    def _skip(self, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        self._skipped = True
        self.replay.scaler.load_state_dict({"scale": self.replay.scale / 2})

    def _scheduler_steps(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._skipped:
            self.moved.setdefault("the learning-rate schedule", self.training.sites.here())
        return stock(*args, **kwargs)
