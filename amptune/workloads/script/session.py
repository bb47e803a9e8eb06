"""Start a script for one job, with all that stands between it and the machine."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from amptune.emulation import devices
from amptune.emulation.backend import Backend
from amptune.runtime.attach.attachment import Wanted
from amptune.runtime.patches import wrap
from amptune.runtime.state import seed_everything
from amptune.workloads.script import sandbox
from amptune.workloads.script.distributed import Group
from amptune.workloads.script.follower import Follower
from amptune.workloads.script.loop_source import Place
from amptune.workloads.script.process import Process
from amptune.workloads.script.program import Program


@dataclass(frozen=True)
class Surroundings:
    """What a job has for its script to run in."""

    job: Path
    upper: Path  # where the script's writes land
    backend: Backend
    heartbeat: Callable[[], None]
    written: Callable[[str], None]
    rank: int = 0
    ranks: int = 1


@dataclass(frozen=True)
class Session:
    process: Process
    follower: Follower
    group: Group
    backend: Backend
    tables: dict[int, tuple[nn.Module, str, torch.Tensor]]  # fp32 buffers as they were before the script cast them


def start(
    program: Program, wanted: Wanted, around: Surroundings, gpus: int, loop: Place | None, seeds: tuple[int, int | None]
) -> Session:
    """The first seed is for a script that sets none. A second replaces its own, once it has an optimizer."""
    backend, process = around.backend, Process(around.job, around.heartbeat)
    for name in [name for name in os.environ if name.startswith("SLURM_")]:  # the script would take them for its own
        del os.environ[name]
    sandbox.enter(around.job, around.upper, process.refuse, around.written)
    if backend.emulated:
        devices.pretend_gpus(gpus)
    elif around.ranks == 1:
        torch.cuda.device_count = lambda: gpus  # type: ignore[assignment]
    group = Group(around.rank, program.ranks or gpus, around.ranks == 1, backend.emulated, process.refuse)
    follower = Follower(wanted, process, backend, loop)
    if (later := seeds[1]) is not None:
        follower.on_optimizer = lambda: seed_everything(later + 7919 * around.rank)

    def run() -> None:
        if not backend.emulated:
            torch.cuda.set_device(backend.device)
        program.run(around.rank, backend.device.index or around.rank, group.world)

    seed_everything(seeds[0])
    process.start(run)
    return Session(process, follower, group, backend, _keep_tables() if follower.precision.own.half_weights else {})


def _keep_tables() -> dict[int, tuple[nn.Module, str, torch.Tensor]]:
    tables: dict[int, tuple[nn.Module, str, torch.Tensor]] = {}

    def apply(stock: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        for name, buffer in module._buffers.items():
            if buffer is not None and buffer.dtype == torch.float32:
                tables[hash((id(module), name))] = module, name, buffer
        return stock(module, *args, **kwargs)

    wrap(nn.Module, "_apply", apply)
    return tables
