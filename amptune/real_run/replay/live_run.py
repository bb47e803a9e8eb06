"""The real run's model as diagnosis knows it: one step, which can be taken again and again."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from amptune.diagnosis.replay.model_step import LiveModel, ModelStep, Snapshot, Terms
from amptune.diagnosis.step import Replay, Samples, Step
from amptune.emulation import half_kernels
from amptune.emulation.backend import Backend
from amptune.formats.modes import FP32, Mode
from amptune.real_run.attachment import RealRun, StopReplay
from amptune.real_run.batches import Drawn, rows_replaced
from amptune.real_run.replay.starts import StepStart, copied
from amptune.runtime import compat
from amptune.runtime.compat import HALF, no_dispatch
from amptune.runtime.monkeypatch import temporarily
from amptune.runtime.nested import map_tensors, tensors_of
from amptune.runtime.samples import file_name
from amptune.runtime.state import FiniteBuffers
from amptune.training.script.replay.objects import Objects

Rows = tuple[int, ...]  # for each place in a batch, the place whose sample it gets


class NoBackward(Exception):
    """The script's statements have ended before their backward pass, as they may over a NaN."""


class NewHalfKernel(Exception):
    """A twin has met a kernel that refuses fp32, and can pass it the next time."""


class LiveRun(LiveModel):
    """`scale` is what the script's own loss scaler now multiplies by."""

    def __init__(self, attachment: RealRun, start: StepStart, mode: Mode, scale: float, buffers: FiniteBuffers) -> None:
        assert start.statements is not None
        model = attachment.start()
        device = next((p.device for p in model.parameters() if p.is_cuda), torch.device("cpu"))
        super().__init__(model, mode, Backend(device))
        self.buffers = buffers  # found anew, they would lack the very one that the step has spoilt
        self.attachment, self.began, self.statements, self.scale = attachment, start, start.statements, scale
        self._globals, self._variables = start.frames[self.statements.depth]
        objects, own = Objects([*self._variables.values(), self._globals]), set(map(id, model.buffers()))
        objects.tensors = [tensor for tensor in objects.tensors if id(tensor) not in own]  # DDP has a list of those
        self._objects = objects.capture()

    def _cast(self) -> dict[str, torch.Tensor]:
        return {}

    def raise_if_ours(self, error: BaseException, mode: Mode) -> None:
        if mode.widens and (kernel := half_kernels.find(error, False) or half_kernels.find(error, True)):
            half_kernels.known.append(kernel)
            raise NewHalfKernel

    def step(self, drawn: Drawn | None) -> "RunStep":
        """At the weights as they are, which no replay changes, so that they need no copy."""
        start = Snapshot((), self.began.attributes, self.began.random)
        return RunStep(self, start, None, self.began.number, same_dropout=False, drawn=drawn)

    def began_with_infinities(self) -> bool:
        """In half precision, so that something before the step has overflowed, and no twin can undo that."""
        used = tensors_of([value for name, value in self._variables.items() if name in self.statements.read])
        return any(tensor.dtype in HALF and not (tensor < torch.inf).all() for tensor in used)

    def forward(self, batch: Rows | None, mode: Mode, training: bool = True) -> Terms:
        terms: Terms = {}
        self._run(batch, mode, lambda tensors, gradients, scaled, own: terms.update(own))
        return terms

    def take_passes(self, batch: Rows | None, how: Replay, training: bool, terms: Terms) -> float:
        def backward(tensors: Any, gradients: Any, scaled: bool, own: Terms) -> None:
            terms.update({name: term.detach() for name, term in own.items()})
            factor = how.loss_scale / (self.scale if scaled else 1.0)
            losses = [loss.float() * factor for loss in compat.tensors_in([tensors])]
            weights = [weight for weight in self.parameters.values() if weight.requires_grad]
            for weight, gradient in zip(weights, torch.autograd.grad(losses, weights, gradients, allow_unused=True)):
                weight.grad = gradient

        self._run(batch, how.mode, backward)
        return how.loss_scale

    def _run(self, rows: Rows | None, mode: Mode, on_backward: Callable[[Any, Any, bool, Terms], None]) -> None:
        self.count_pass(mode)
        with self._as_it_began(mode, on_backward), rows_replaced(self.began.values(), rows), suppress(StopReplay):
            with no_dispatch():
                variables = copied(self._variables)
                for name in self.statements.read & variables.keys():
                    variables[name] = map_tensors(_without_history, variables[name])
            if self.statements.body.at_top_level:
                self._globals.update(variables)
            try:
                self.statements.body.run(self._globals, variables, [None])
            except SystemExit as exit_:
                raise NoBackward(f"the script calls exit({exit_.code!r})").with_traceback(exit_.__traceback__) from None
            raise NoBackward("the script leaves the step")

    @contextmanager
    def _as_it_began(self, mode: Mode, on_backward: Callable[..., None]) -> Iterator[None]:
        attachment, precision = self.attachment, self.attachment.precision
        globals_now = dict(self._globals)

        def put_back() -> None:
            with no_dispatch():
                self._objects.restore()
            self._globals.update(globals_now)
            for name in self._globals.keys() - globals_now.keys():
                del self._globals[name]

        with ExitStack() as stack:
            stack.callback(put_back)
            stack.enter_context(temporarily(attachment, depth=0, on_backward=on_backward))
            own_mode = FP32 if mode.widens else precision.mode
            stack.enter_context(temporarily(precision, mode=own_mode, _supplied=None, _held_back=[]))
            for device, dtype in self.began.autocasts:
                stack.enter_context(torch.autocast(device, dtype=dtype))
            for clean_up in (precision.release, attachment.losses.forget, torch.clear_autocast_cache):
                clean_up()
                stack.callback(clean_up)
            if not torch.is_grad_enabled():  # a model's call then does not count as training
                precision.supply()
            yield


@dataclass(frozen=True, eq=False)
class RunStep(ModelStep):
    """Its `batch` says which rows stand where, or is None for the batch as it was."""

    live: LiveRun
    drawn: Drawn | None = None
    suspects: Rows = ()

    def nudged(self, seed: int, rounding: float) -> Step:
        start = replace(self.start, weights=self.live.snapshot().weights)
        return replace(self, start=start.nudged(seed, rounding))

    def watch_forward(self, watch: compat.OperatorMode) -> Terms:
        def forward() -> Terms:
            with self.live.visit(self.start, self.live.mode), watch:
                return self.live.forward(None, self.live.mode)

        return self.live.activations.without_graph(forward)

    def halves(self, filler: Sequence[int] = ()) -> list["RunStep"]:
        """On each half of its suspects. The other places get rows that are known to be good, or the same ones again."""
        size = self.drawn.size if self.drawn else 0
        suspects = self.suspects or tuple(range(size))

        def keeping(kept: Rows) -> RunStep:
            others = filler or kept
            rows = tuple(row if row in kept else others[row % len(others)] for row in range(size))
            return replace(self, batch=rows, suspects=kept)

        middle = len(suspects) // 2
        return [keeping(suspects[:middle]), keeping(suspects[middle:])] if middle else []

    def narrowed(self, passing: Step) -> Sequence[Step]:
        assert isinstance(passing, RunStep)
        return self.halves(passing.suspects)

    def samples(self) -> Samples:
        drawn = self.drawn or Drawn(0)
        suspects = self.suspects or range(drawn.size)
        if len(suspects) != 1:
            return Samples(f"the batch of samples {list(drawn.indices[:16])}" if drawn.indices else "this batch")
        if not drawn.indices:
            return Samples(f"item {suspects[0]} of the batch")
        index = drawn.indices[suspects[0]]
        return Samples(f"sample {index}", index, file_name(drawn.dataset, index))


def _without_history(tensor: torch.Tensor) -> torch.Tensor:
    """An earlier step may have made it, as a GAN's generator makes the critic's input. Its graph is not ours."""
    return tensor if tensor.grad_fn is None else tensor.detach().requires_grad_()
