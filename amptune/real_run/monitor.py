"""Follow each step of a real run, and have the ranks agree on one that goes wrong or is about to."""

import functools
import multiprocessing.util
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.optim import Optimizer

from amptune.diagnosis.headroom import PeakLimit
from amptune.errors import AmptuneError, in_a_line
from amptune.real_run.attachment import RealRun
from amptune.real_run.examine import CAUSES, Cause
from amptune.real_run.journal import Journal
from amptune.real_run.ranks import Ranks, leaving_together, own_rank
from amptune.real_run.replay.starts import Starts, StepStart, stack_of, users_frames
from amptune.real_run.responses import Responses
from amptune.real_run.watched import WatchedModels
from amptune.runtime import compat
from amptune.runtime.bad_step import Symptom
from amptune.runtime.guard.guard import TrainingFault
from amptune.runtime.hooks.losses import Terms
from amptune.runtime.monkeypatch import temporarily

Method = TypeVar("Method", bound=Callable[..., None])


def _never_raising(method: Method) -> Method:
    """An error of our own ends the watching, and not the run."""

    @functools.wraps(method)
    def guarded(self: "Monitor", *args: Any) -> None:
        if self._failure is None:
            with self._minding_errors():
                method(self, *args)

    return torch.compiler.disable(guarded)  # type: ignore[return-value]


class Monitor:
    def __init__(self, run: RealRun) -> None:
        self.run, self.journal, self._starts = run, Journal(run.orders), Starts()
        self.number = 0  # of the step under way; each backward pass is one
        self._watched: WatchedModels | None = None
        self._ranks, self._responses = Ranks(), Responses(run, self.journal)
        self._failure: Exception | None = None
        self._has_ended = False  # its watching, on every rank
        self._step: tuple[StepStart | None, Terms, bool] | None = None  # whose backward pass is under way
        self._overflowed: StepStart | None = None  # the first whose gradients are not finite
        self._any_overflows = False  # on any rank
        self._since_update = 0
        self._untold: Cause | None = None  # a cure that this rank has found away from the others
        # Unlike `atexit` this also runs in a process that `multiprocessing` has started.
        multiprocessing.util.Finalize(None, self._at_exit, exitpriority=1000)
        multiprocessing.util.Finalize(None, compat.let_autograd_finish, exitpriority=999)

    @property
    def watched(self) -> WatchedModels:
        if self._watched is None:
            self._watched = WatchedModels(self.run, self.journal, self.number)
        return self._watched

    def forget_models(self) -> None:
        self._stop_looking()
        self._watched = self._starts.open = None

    # What the attachment tells.

    @_never_raising
    def begin(self) -> None:
        """The script is at an autocast block or a model call, where a step may begin."""
        frames, earlier = users_frames(), self._starts.open
        stack = stack_of(frames)
        if not self._starts.begins_a_step(stack):
            return
        self._stop_looking()
        if earlier is not None and earlier.stack == stack and self.watched.left_over_a_nan(earlier, frames):
            self._examine_left_step("the script has left out a step that is not finite")
        start = self._starts.begin(self.number, frames, self.watched.attributes.capture(), self.run.random)
        self.watched.begin(start, self._since_update)

    @_never_raising
    def calling(self, inputs: list[Any]) -> None:
        if self._starts.open is not None and not self._starts.open.inputs:
            self._starts.open.inputs = inputs

    def returned(self, output: Any) -> None:
        if self._starts.open is not None and torch.is_grad_enabled():
            self._starts.open.output = output

    @_never_raising
    def failed(self, error: BaseException) -> None:
        """The step is examined now, since a trainer may take its model apart as the error passes."""
        self._stop_looking()
        if self._cannot_be_examined(error):
            self._starts.open = None
        elif isinstance(error, Exception | SystemExit) and not isinstance(error, StopIteration):
            self._examine_left_step(f"the forward pass raised {in_a_line(error)}")

    @_never_raising
    def before_backward(self, terms: Terms, scaled: bool) -> None:
        self._stop_looking()
        self._step = self._starts.reached_backward(), {name: term.detach() for name, term in terms.items()}, scaled

    @torch.compiler.disable
    def after_backward(self) -> None:
        """The ranks meet here, whatever has failed on one of them."""
        if self._has_ended:
            return
        with self._minding_errors():
            self._ranks.meet()
        start, symptom, limit = None, None, None
        if self._failure is None and self._step is not None:
            with self._minding_errors():
                start, terms, scaled = self._step
                symptom, limit = self.watched.read(start, terms, scaled)
        self._step = None
        overflows = symptom is None and self._watched is not None and self._watched.symptoms.overflows
        self._overflowed = (self._overflowed or start) if overflows else None
        has_news = bool(symptom or limit or self._failure or self._untold)
        has_news, self._any_overflows = self._ranks.any(has_news, overflows)
        if has_news:
            self._confer(start, symptom, limit)
        self.number += 1
        self._since_update += 1

    @torch.compiler.disable
    def allows(self, optimizer: Optimizer) -> bool:
        """A gradient that is not finite is no fault before now: the script may have a scaler or a check of its own."""
        left_out = self._responses.left_out
        if self._any_overflows and not self._has_ended and optimizer not in left_out:
            symptom = None
            with self._minding_errors():
                symptom = self.watched.bad_gradient(optimizer)
            self._confer(self._overflowed, symptom, None)
        if self._since_update:
            self.run.batches.keep_only(self._since_update)
        self._since_update = 0
        if optimizer in left_out:
            left_out.remove(optimizer)
            self._overflowed = None
            return False
        if self._watched is not None and not (self._watched.symptoms.overflows or self.run.engines.loss_scale):
            self._watched.symptoms.updated()
        return True

    @_never_raising
    def engine_updated(self, skipped: bool, scale: float, is_near_the_end: bool) -> None:
        self.watched.symptoms.engine_updated(skipped, scale, is_near_the_end)

    # What it does about it.

    def _confer(self, start: StepStart | None, symptom: Symptom | None, limit: PeakLimit | None) -> None:
        step = self.number if start is None else start.number
        cause, self._untold = self._untold or Cause("none"), None
        if self.run.engine.name is not None:
            cause = self._examine_together(step, start, symptom, limit)
        elif self._failure is None and (symptom or limit):
            with self._minding_errors():
                cause = self._responses.examine(self.watched, step, start, symptom, limit)
        causes, symptoms, failures = zip(*self._ranks.gather((cause, symptom, self._failure is not None)))
        if any(failures):
            self._failure, self._has_ended = self._failure or RuntimeError("it has failed on another rank"), True
            return
        speaker = min(range(len(causes)), key=lambda rank: (CAUSES.index(causes[rank].kind), symptoms[rank] is None))
        regions = tuple(dict.fromkeys(region for own in causes for region in own.regions))
        cause = replace(causes[speaker], regions=regions)
        # Whatever has spoilt one rank's gradients has reached the others'.
        symptom = next((own for own in symptoms if own and own.kind not in ("zero", "scale")), symptoms[speaker])
        stop = None
        with self._minding_errors():
            stop = self._responses.act(self.watched, step, start, cause, symptom, speaker == (own_rank() or 0))
        stop = self._ranks.gather(stop)[speaker]  # nobody leaves before the step is saved
        if stop is not None:
            raise TrainingFault(*stop)

    def _examine_together(
        self, step: int, start: StepStart | None, symptom: Symptom | None, limit: PeakLimit | None
    ) -> Cause:
        """Each rank that has seen something leads in its turn, until one has found the cause."""
        is_able = self._failure is None and self.watched.can_replay(start)
        able, asking = zip(*self._ranks.gather((is_able, bool(symptom or limit))))
        if not all(able):
            self.journal.give_up("diagnosing a step", step, AmptuneError("not every rank can take it again"))
            return Cause("own")
        cause = Cause("none")
        for leader in (rank for rank, asks in enumerate(asking) if asks):
            send = functools.partial(self._ranks.broadcast, sender=leader)
            with self._minding_errors():
                if leader != (own_rank() or 0):
                    self.watched.follow(start, functools.partial(send, None))
                else:
                    with ExitStack() as stack:
                        stack.callback(send, None)
                        stack.enter_context(temporarily(self.watched, announce=send))
                        cause = self._responses.examine(self.watched, step, start, symptom, limit)
            if any(self._ranks.any(bool(cause.findings), self._failure is not None)):
                break
        return cause

    def _examine_left_step(self, reason: str, exiting: bool = False) -> None:
        """No other rank can be asked here, since they may be inside a collective."""
        start = self._starts.left()
        if exiting and self._step is not None:  # the backward pass has raised
            start = self._step[0]
        elif exiting and start is None and self._watched is not None and self._watched.symptoms.scale is None:
            start = self._overflowed
        if start is None or self.run.engine.name is not None:  # a sharded model's replay needs all ranks
            return
        with nullcontext() if self.journal.rank is None else leaving_together(Path(self.run.orders.run).parent):
            cause = self._responses.explain(self.watched, start, reason, exiting)
        self._untold = cause if cause.regions else self._untold

    @_never_raising
    def _at_exit(self) -> None:
        self._stop_looking()
        self.journal.flush(self.number)
        error = getattr(sys, "last_value", None)
        if self._cannot_be_examined(error):
            return
        how = "ended" if error is None else f"raised {in_a_line(error)}"
        self._examine_left_step(f"the script {how} in the middle of a step", exiting=True)

    def _cannot_be_examined(self, error: BaseException | None) -> bool:
        return isinstance(error, KeyboardInterrupt) or compat.is_out_of_memory(error) or self._device_failed(error)

    def _device_failed(self, error: BaseException | None) -> bool:
        if self._watched is not None and error is not None:
            self._watched.saver.save_if_device_failed(error, self._watched.symptoms.scale)
        return compat.is_device_failure(error)

    def _stop_looking(self) -> None:
        if self._watched is not None:
            self._watched.stop_looking()

    @contextmanager
    def _minding_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._device_failed(error):  # the script's own, which surfaces at our host sync
                raise
            self._stop_looking()
            self._failure, self._starts.open = error, None
            self.journal.give_up("watching", self.number, error)
