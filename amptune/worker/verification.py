"""Read back what the user's own trainer makes of the emitted files."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from amptune.emulation.backend import Backend, half_dtype
from amptune.formats.modes import FP32
from amptune.runtime import compat, regions
from amptune.runtime.state import ModuleState, seed_everything, seeded
from amptune.spec import Settings
from amptune.study.records import Check
from amptune.worker.building import build_task
from amptune.workloads.protocol import Trained, Workload
from amptune.workloads.steps.live_task import LiveTask

EXACT = 1e-3  # relative; two fp32 runs of one batch


def verify(
    workload: Workload, winner: Settings, folder: Path, steps: int, backend: Backend, heartbeat: Callable[[], None]
) -> Iterator[Check]:
    dtypes: set[torch.dtype] = set()

    def observe(module: torch.nn.Module, args: Any) -> None:
        heartbeat()
        if compat.autocast_enabled("cuda"):
            dtypes.add(compat.autocast_dtype("cuda"))
        dtypes.update(p.dtype for p in module.parameters(recurse=False) if p.dtype in compat.HALF)

    seed_everything(0)
    with backend.arithmetic(winner.mode), register_module_forward_pre_hook(observe):
        trained = workload.train_emitted(winner, folder, steps, backend)
    fired = regions.fired()
    finite = sum(all(map(math.isfinite, step.values())) for step in trained.losses)
    yield _check(f"steps with finite losses in {trained.trainer}", steps, finite)
    names = " and ".join(sorted(str(dtype) for dtype in dtypes or {torch.float32}))
    yield _check("dtype", str(half_dtype(winner.mode)).removeprefix("torch."), names.replace("torch.", ""))
    yield _check("batch size", winner.batch_size, trained.batch_size)
    live = build_task(workload, winner.but(precision="fp32", fp32=()), 0, backend, heartbeat)
    expected = [group["lr"] for group in live.optimizer().param_groups]
    ratios = [found / wanted for found, wanted in zip(trained.rates, expected) if wanted] or [math.nan]
    yield _close("learning rate", winner.lr, winner.lr * max(ratios, key=lambda ratio: abs(ratio - 1)))
    yield from _weights(live, trained)
    for region in winner.fp32:
        yield _check(str(region), "fired", "fired" if region in fired else "never ran")


def _weights(live: LiveTask, trained: Trained) -> Iterator[Check]:
    """One batch through the trainer's model and a trial's, with equal weights, in fp32."""
    trained.model.float().train()
    live.model.load_state_dict(trained.model.state_dict())
    live.attributes.restore(ModuleState(trained.model).capture())
    with seeded(0):
        theirs: Mapping[str, torch.Tensor] = trained.summed(copy.deepcopy(trained.batch))
    with seeded(0):
        ours = live.forward(copy.deepcopy(trained.batch), FP32)
    checks = [
        _close(f"weight of {name}", live.settings.weight(name), theirs[name].item() / term.item())
        for name, term in ours.items()
        if term.item() and name in theirs
    ]
    shown = [check for check in checks if check.expected != "1" or not check.passed]
    yield from shown
    yield _check("other loss terms at weight 1", len(ours) - len(shown), len(theirs) - len(shown))


def _check(name: str, expected: object, found: object) -> Check:
    return Check(name=name, expected=str(expected), found=str(found), passed=expected == found)


def _close(name: str, expected: float, found: float) -> Check:
    passed = math.isclose(expected, found, rel_tol=EXACT)
    return Check(name=name, expected=f"{expected:.4g}", found=f"{found:.4g}", passed=passed)
