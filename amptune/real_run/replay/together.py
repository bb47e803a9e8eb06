"""Take a sharded model's step again. No rank can do that alone, so one leads, and the others run what it announces.

Only the forward pass is taken: a backward pass would add to the gradients that the engine is keeping.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from amptune.diagnosis.replay.model_step import Snapshot, Terms
from amptune.diagnosis.step import Regions, Replay, Step, StepResult
from amptune.engines.real import forward_pass_only
from amptune.formats.modes import Mode
from amptune.real_run.batches import Drawn
from amptune.real_run.replay.live_run import LiveRun, Rows, RunStep
from amptune.runtime.state import RandomState


class ShardedRun(LiveRun):
    """Its weights are the engine's business, and are never touched. A twin widens each as an operator takes it."""

    def __init__(self, *args: Any, announce: Callable[[Replay], object] | None) -> None:
        """Only the rank that leads has an `announce`."""
        super().__init__(*args)
        self.announce = announce

    def step(self, drawn: Drawn | None) -> RunStep:
        return ShardedStep(**vars(super().step(drawn)))

    def gradients(self) -> dict[str, Any]:
        return {}

    def take_passes(self, batch: Rows | None, how: Replay, training: bool, terms: Terms) -> float:
        with forward_pass_only(self.model):
            terms.update(self.forward(batch, how.mode))
        return 1.0

    @contextmanager
    def visit(self, snapshot: Snapshot | None, mode: Mode, added: Regions | None = None, **how: Any) -> Iterator[None]:  # type: ignore[override]
        assert snapshot is not None
        with ExitStack() as stack:
            stack.callback(self.attributes.restore, self.attributes.capture())
            stack.callback(RandomState.capture().restore)
            stack.callback(self.use_regions, self.added_regions)
            self.use_regions(self.added_regions if added is None else added)
            self.attributes.restore(snapshot.attributes)
            snapshot.random.restore()
            yield


class ShardedStep(RunStep):
    live: ShardedRun

    def run(self, how: Replay) -> StepResult:
        if self.live.announce is not None:
            self.live.announce(replace(how, watch=None))
        return super().run(how)

    def nudged(self, seed: int, rounding: float) -> Step:
        return self
