"""The models that a real run now trains, with all that is followed of them."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch.optim import Optimizer

from amptune.diagnosis.headroom import PeakLimit
from amptune.diagnosis.replay.generators import is_own
from amptune.diagnosis.step import Regions, Replay
from amptune.diagnosis.trace.sites import Sites
from amptune.errors import AmptuneError
from amptune.formats.modes import MODES, Mode
from amptune.real_run import examine
from amptune.real_run.attachment import RealRun, say
from amptune.real_run.examine import Cause
from amptune.real_run.journal import Journal
from amptune.real_run.peaks import Look, Peaks
from amptune.real_run.replay.alone import alone, unnoticed
from amptune.real_run.replay.live_run import LiveRun, NewHalfKernel, RunStep
from amptune.real_run.replay.starts import StepStart, users_frames
from amptune.real_run.replay.together import ShardedRun
from amptune.real_run.symptoms import Symptoms
from amptune.runtime import compat, regions
from amptune.runtime.bad_step import Symptom, bad_gradient
from amptune.runtime.compat import HALF, HALF_NAMES
from amptune.runtime.guard.faults import Start
from amptune.runtime.guard.saver import Saver
from amptune.runtime.hooks.losses import Terms
from amptune.runtime.nested import tensors_of
from amptune.runtime.optimizers import weights_of
from amptune.runtime.state import ModuleState, RandomState


class WatchedModels:
    def __init__(self, run: RealRun, journal: Journal, number: int) -> None:
        self.run, self.journal, self.model = run, journal, run.start()
        self.attributes, self.symptoms = ModuleState(self.model), Symptoms(self.model)
        self.saver = Saver(self.model, Path(run.orders.steps), run.orders.source, journal.rank)
        RandomState.card = next((weight.device for weight in self.model.parameters() if weight.is_cuda), "cuda")
        self._sites = Sites(self.model, None)
        self._peaks = Peaks(number + 1)  # by when it is known whether the script compiles
        self._look: Look | None = None  # at the step under way
        self._is_looking = self._cannot_replay = False
        self.announce: Callable[[Replay], object] | None = None  # while this rank leads a sharded model's replays
        self._scaled = False  # whether the script's own scaler scaled the latest loss

    @property
    def mode(self) -> Mode:
        """As the script has been seen to run."""
        precision = self.run.precision
        if not precision.as_written:
            name = precision.mode.name
        elif precision.asked_for:
            name = HALF_NAMES[precision.asked_for[0]]
        elif self.run.engine.half is not None:
            name = f"master-{HALF_NAMES[self.run.engine.half]}"
        else:
            half = next((weight.dtype for weight in self.model.parameters() if weight.dtype in HALF), None)
            name = "fp32" if half is None else f"pure-{HALF_NAMES[half]}"
        return replace(MODES[name], tf32=None)

    @property
    def is_sharded(self) -> bool:
        return self.run.engine.name is not None

    def can_replay(self, start: StepStart | None) -> bool:
        return start is not None and start.statements is not None and not self._cannot_replay

    def follow(self, start: StepStart | None, hear: Callable[[], Replay | None]) -> None:
        """Take this rank's own step each time that the leading one takes its."""

        def serve(step: RunStep) -> bool:
            while (how := hear()) is not None:
                with suppress(AmptuneError):  # a region that fits nothing, which the leader meets too
                    step.run(how)
            return True

        if not self._replay(start, serve):  # which has been said; the leader will have met the same failure
            while hear() is not None:
                pass

    def bad_gradient(self, optimizer: Optimizer) -> Symptom | None:
        """One that this optimizer is about to use. A fused one is told of an overflow, and skips by itself."""
        if self.run.supplies_scale or getattr(optimizer, "found_inf", None) is not None:
            return None
        own = {id(weight) for weight in weights_of(optimizer)}
        return bad_gradient({name: weight for name, weight in self.model.named_parameters() if id(weight) in own})

    def raise_scale_again(self) -> None:
        """After the cure of a collapse. By itself a scaler would take thousands of steps for each doubling."""
        scale = self._scale()
        self.run.engines.set_loss_scale(self.symptoms.highest_scale)
        if isinstance(scale, torch.Tensor):
            scale.fill_(self.symptoms.highest_scale)
        elif self.run.supplied is not None:
            self.run.supplied.value = self.symptoms.highest_scale

    def begin(self, start: StepStart, place_in_update: int) -> None:
        if self.saver.rescues and not self.is_sharded:
            self.saver.keep(self._for_a_file(start, self.run.batches.likely(place_in_update, start.values)))
        self._look = None
        if self._is_due(start) and not self.run.compiled:
            self._look, self._is_looking = Look(self._sites), True
            self._look.__enter__()

    def stop_looking(self) -> None:
        if self._look is not None and self._is_looking:
            self._is_looking = False
            compat.leave_mode(self._look)

    def read(self, start: StepStart | None, terms: Terms, scaled: bool) -> tuple[Symptom | None, PeakLimit | None]:
        """What is wrong with the step whose backward pass has just ended, and what is about to be."""
        self._scaled = scaled
        symptom, limit = self.symptoms.read(terms, self._scale()), None
        if symptom is not None and symptom.kind == "buffer" and start is not None:
            # One that was so before the step, as a range that has been reset is, was meant to be.
            if self.symptoms.buffers.drop_unless_finite(start.attributes):
                symptom = self.symptoms.read(terms, self._scale())
        if symptom is None and start is not None and self._is_due(start):
            if self._look is None and self.is_sharded:  # a second pass needs all ranks, who then look for overflows
                limit = self._peaks.observe(start.number, {}) or PeakLimit(math.inf, frozenset())
            else:
                limit = self._peaks.observe(start.number, self._look.sizes() if self._look else self._look_again(start))
            self.journal.note_largest(start.number, self._peaks.largest)
        self._look = None
        self.journal.note_step(self.symptoms.loss, self.symptoms.scale)
        return symptom, limit

    def left_over_a_nan(self, start: StepStart, frames: list[FrameType]) -> bool:
        """Whether an open step shows a value that is not finite. A script may leave one for many other reasons."""
        assert start.statements is not None
        now = frames[start.statements.depth].f_locals
        results = tensors_of([start.output, *(now.get(name) for name in start.statements.stale)])
        floats = [tensor.detach() for tensor in results if tensor.is_floating_point()]
        return compat.first_nonfinite(dict(enumerate(floats))) is not None or self.has_spoilt_buffers()

    def has_spoilt_buffers(self) -> bool:
        return compat.first_nonfinite(self.symptoms.buffers.now()) is not None

    def examine(self, start: StepStart | None, symptom: Symptom | None, limit: PeakLimit | None) -> Cause:
        """With neither a symptom nor a limit, the script has left the step."""

        def ask(step: RunStep) -> Cause:
            if self.is_sharded and symptom is not None and symptom.kind in ("zero", "scale", "gradient"):
                return examine.of_forward_pass(step, symptom, self.symptoms.losses)
            if symptom is not None and symptom.kind == "zero":
                return examine.of_dead_term(step, symptom.term or "")
            if symptom is not None and symptom.kind == "gradient" and self._scaled:
                return Cause(
                    "scaler", note="the loop steps its optimizer past its scaler, which would have skipped this"
                )
            if symptom is None and limit is not None:
                return examine.of_large_values(step, limit, self.symptoms.losses)
            return examine.of_bad_step(step, symptom, self.symptoms.losses)

        return self._replay(start, ask) or Cause("own")

    def cure(self, found: Regions) -> None:
        self.run.add_regions(found)
        if found and self.run.compiled:
            torch.compiler.reset()  # it does not notice that a module has another `forward`

    def save(self, start: StepStart | None, reason: str) -> tuple[str, Path | None]:
        """As the guard does, and in its words."""
        if start is None or self.is_sharded:
            return reason, None
        return self.saver.save(reason, self._as_it_ran(start), self.symptoms.scale, numbers=_numbers(start))

    def write(self, start: StepStart | None, reason: str, cause: Cause) -> Path | None:
        if start is None or self.is_sharded:  # no rank has the weights
            return None
        try:
            fields = {"numbers": _numbers(start), "limit": cause.limit}
            return self.saver.write(reason, self._as_it_ran(start), self.symptoms.scale, **fields)
        except Exception as error:  # the cure matters more than the file
            say(f"step {start.number} could not be saved: {error}")
            return None

    def _is_due(self, start: StepStart) -> bool:
        is_watched = self.run.orders.on_fault == "cure" and start.number >= self._peaks.due
        return is_watched and self.mode.half == "float16"

    def _look_again(self, start: StepStart) -> dict[Any, float]:
        """Compiled code shows no operators, so its forward pass is taken once more, without the compiler."""
        look = Look(self._sites)
        return look.sizes() if self._replay(start, lambda step: step.watch_forward(look)) is not None else {}

    def _scale(self) -> torch.Tensor | float | None:
        if self._scaled:
            return compat.scale_of(self.run.own_scaler)
        return self.run.supplied.value if self.run.supplies_scale and self.run.supplied else self.run.engines.loss_scale

    def _replay(self, start: StepStart | None, ask: Callable[[RunStep], Any]) -> Any:
        """None if that fails, which is said once. After running out of memory it tries again with less."""
        if start is None or start.statements is None:
            why = AmptuneError("no statements of one loop were found that lead from a model call to its backward pass")
            self.journal.give_up("diagnosing a step", self.journal.steps, why)
            return None
        if self._cannot_replay:
            return None
        lean = False
        while True:
            try:
                with self._at(start) as step:
                    step.live.activations.on_host = lean
                    return ask(step)
            except NewHalfKernel:
                continue
            except Exception as error:
                if compat.is_device_failure(error):
                    raise
                if lean or not compat.is_out_of_memory(error):
                    self._cannot_replay = True
                    self.journal.give_up("diagnosing", start.number, error)
                    return None
                lean = True

    @contextmanager
    def _at(self, start: StepStart) -> Iterator[RunStep]:
        modes, scale = compat.function_modes(), self._scale() if self._scaled else 1.0
        with compat.thread_state_set_aside(), compat.with_function_modes(modes), unnoticed(), ExitStack() as stack:
            if not self.is_sharded:
                stack.enter_context(alone())
            # Taking a candidate out again must not take out a region that the script has put in by itself.
            self.run.add_regions(regions.applied(self.model.main) if self.model.main is not None else ())
            kind = partial(ShardedRun, announce=self.announce) if self.is_sharded else LiveRun
            live = kind(self.run, start, self.mode, float(scale or 1.0), self.symptoms.buffers)
            yield live.step(self.run.batches.among(start.values()))

    def _as_it_ran(self, start: StepStart) -> Start:
        drawn = self.run.batches.among(start.values())
        return self._for_a_file(start, drawn and drawn.value)

    def _for_a_file(self, start: StepStart, batch: Any) -> Start:
        """A search replays the whole of the loop's body, and so begins from the earlier random state."""
        return Start(start.number, batch, start.attributes, start.earlier_random)


def _numbers(start: StepStart) -> dict[str, float]:
    """The plain numbers among the variables of the user's own code, of which a later term may depend on one."""
    scopes = [(frame.f_globals, frame.f_locals) for frame in users_frames()] + list(start.frames.values())
    own = [scope for pair in scopes if is_own(sys.modules.get(pair[0].get("__name__", ""))) for scope in pair]
    return {name: value for scope in own for name, value in scope.items() if type(value) in (int, float, bool)}
