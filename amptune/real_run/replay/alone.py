"""What keeps a replay from the rest of the run: from the other ranks, the gradient hooks, the compiler and the log."""

import io
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils import checkpoint

from amptune.errors import AmptuneError
from amptune.runtime.monkeypatch import MonkeyPatches
from amptune.training.script.distributed import Done, pass_through

_SENDS_NOTHING = ("broadcast", "barrier", "reduce")  # and leaves this rank's tensors as they are


@contextmanager
def alone() -> Iterator[None]:
    """The other ranks wait meanwhile. This one takes them to be just like itself."""
    with ExitStack() as stack:
        patches = stack.enter_context(MonkeyPatches("one rank can take a step again by itself"))
        for wrapper in (nn.parallel.DistributedDataParallel, nn.DataParallel):
            patches.set(wrapper, "forward", pass_through)
        patches.add(checkpoint.CheckpointFunction, "apply", staticmethod(_without_reentry))
        if dist.is_available() and dist.is_initialized():
            _mirror(patches)
        yield


@contextmanager
def unnoticed() -> Iterator[None]:
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()), uncompiled():
        yield


@contextmanager
def uncompiled() -> Iterator[None]:
    if hasattr(torch.compiler, "set_stance"):  # torch 2.6 and up
        with torch.compiler.set_stance("force_eager"):
            yield
    else:
        with sys.modules["torch._dynamo"].config.patch(disable=True):
            yield


def _without_reentry(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
    """A replay uses `autograd.grad`, which sets off none of DDP's hooks. A reentrant checkpoint refuses that."""
    return checkpoint.checkpoint(function, *args, use_reentrant=False, preserve_rng_state=preserve_rng_state)


def _mirror(patches: MonkeyPatches) -> None:
    """At the process group, through which every collective passes, under whichever name it was imported."""

    def add_up(group: Any, tensors: Any, options: Any = None) -> Done:
        if options is None or options.reduceOp == dist.ReduceOp.SUM:
            for tensor in tensors:
                tensor.data.mul_(group.size())
        return Done()

    def gather(group: Any, outputs: Any, inputs: Any, options: Any = None) -> Done:
        for output in outputs[0]:
            output.data.copy_(inputs[0].data)
        return Done()

    def gather_into_one(group: Any, output: torch.Tensor, own: torch.Tensor, options: Any = None) -> Done:
        output.data.view(group.size(), *own.shape).copy_(own.data)
        return Done()

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise AmptuneError("the step exchanges data with other ranks in a way that one rank cannot play alone")

    for name, method in vars(dist.ProcessGroup).items():
        if "-> " in (about := getattr(method, "__doc__", None) or "") and "Work" in about.partition("-> ")[2]:
            mirror: Any = {"allreduce": add_up, "allgather": gather}.get(name, refuse)
            if name in ("_allgather_base", "all_gather_single"):
                mirror = gather_into_one
            patches.set(dist.ProcessGroup, name, _nothing if name in _SENDS_NOTHING else mirror)


def _nothing(*args: Any, **kwargs: Any) -> Done:
    return Done()
