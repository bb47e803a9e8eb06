"""After a device-side assert nothing can be copied off the GPU, so the guard keeps a step on the host beforehand."""

import multiprocessing.util
import os
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from amptune.runtime.guard.faults import Start, Weights
from amptune.runtime.nested import map_tensors

TIME_SHARE = 0.005  # of the run, at most, goes on copying weights


class Rescue:
    """Has every step's batch, and weights from as recently as their copying can be afforded."""

    def __init__(self, shared: Path | None, rank: int = 0) -> None:
        """Several ranks have the same weights. So the first on each node keeps them for all, in the file `shared`."""
        self._shared = shared
        self._keeps_weights = shared is None or int(os.environ.get("LOCAL_RANK", rank)) == 0
        if shared is not None and self._keeps_weights:
            multiprocessing.util.Finalize(None, shared.unlink, kwargs={"missing_ok": True}, exitpriority=0)
        self.step: Start | None = None
        self._due = 0.0

    def keep(self, start: Start, weights: Callable[[Start], Weights]) -> None:
        # The copy is queued ahead of the step's kernels, so it is whole before one of them can fail.
        batch = map_tensors(
            lambda tensor: tensor.detach().to("cpu", non_blocking=True) if tensor.is_cuda else tensor, start.batch
        )
        if self.step is not None and time.monotonic() < self._due:
            self.step = replace(self.step, number=start.number, batch=batch, random=start.random)
            return
        torch.cuda.synchronize()  # so that the wait for earlier work is not counted as copying
        began = time.monotonic()
        attributes = {key: (None, map_tensors(torch.Tensor.cpu, held)) for key, (_, held) in start.attributes.items()}
        self.step = replace(start, batch=batch, attributes=attributes, weights_from=start.number)
        if self._shared is None:
            self.step = replace(self.step, weights=weights(start))
        elif self._keeps_weights:
            self._shared.parent.mkdir(parents=True, exist_ok=True)
            torch.save((start.number, weights(start)), partial := self._shared.with_suffix(".part"))
            partial.replace(self._shared)
        self._due = began + (time.monotonic() - began) / TIME_SHARE

    def with_weights(self) -> Start:
        assert self.step is not None
        if self._shared is None:
            return self.step
        number, weights = torch.load(self._shared, weights_only=True)
        return replace(self.step, weights=weights, weights_from=number)
