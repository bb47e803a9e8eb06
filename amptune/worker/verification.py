"""Read back what the user's own trainer makes of the emitted files."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.modules.module import register_module_forward_pre_hook

from amptune.emulation.backend import Backend, half_dtype
from amptune.formats.modes import FP32
from amptune.runtime import compat, regions
from amptune.runtime.state import ModuleState, seed_everything, seeded
from amptune.spec import Settings
from amptune.study.records import Check, HardSamples
from amptune.worker.building import build_task
from amptune.worker.twin_checks import against_twins, not_made
from amptune.workloads.protocol import Trained, Workload
from amptune.workloads.steps.live_task import LiveTask

EXACT = 1e-3  # relative; two fp32 runs of one batch


def verify(
    workload: Workload,
    winner: Settings,
    folder: Path,
    steps: int,
    backend: Backend,
    heartbeat: Callable[[], None],
    hard: Sequence[HardSamples] = (),
) -> Iterator[Check]:
    """`winner` is what stable.yaml and the allowlist in `folder` say."""
    dtypes: set[torch.dtype] = set()

    def observe(module: torch.nn.Module, args: Any) -> None:
        heartbeat()
        if compat.autocast_enabled("cuda"):
            dtypes.add(compat.autocast_dtype("cuda"))
        dtypes.update(p.dtype for p in module.parameters(recurse=False) if p.dtype in compat.HALF)

    seed_everything(0)
    with backend.arithmetic(winner.mode), register_module_forward_pre_hook(observe):
        trained = workload.train_emitted(winner, folder, steps, backend)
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
    del live
    if dist.is_initialized() and dist.get_world_size() > 1:  # a replay would leave the others' collectives unanswered
        yield not_made("steps and their fp32 twins", "several ranks cannot replay a step")
    else:
        in_force = winner.but(fp32=regions.applied(trained.model))
        yield from against_twins(
            build_task(workload, in_force, 0, backend, heartbeat), hard, trained.model.state_dict()
        )
    fired = regions.fired()
    for region in winner.fp32:
        yield _check(str(region), "fired", "fired" if region in fired else "never ran")


def _weights(live: LiveTask, trained: Trained) -> Iterator[Check]:
    """One batch through the trainer's model and a trial's, with equal weights, in fp32."""
    trained.model.float().train()
    live.model.float().load_state_dict(trained.model.state_dict())
    attributes = ModuleState(trained.model).capture()

    def terms_of(forward: Callable[[Any], Mapping[str, torch.Tensor]]) -> dict[str, float]:
        with seeded(0), live.backend.arithmetic(FP32):
            return {name: term.item() for name, term in forward(copy.deepcopy(trained.batch)).items()}

    def in_a_trial(batch: Any) -> Mapping[str, torch.Tensor]:
        live.attributes.restore(attributes)
        return live.forward(batch, FP32)

    theirs, ours, again = map(terms_of, (trained.summed, in_a_trial, in_a_trial))
    if any(abs(again.get(name, math.inf) - term) > EXACT * abs(term) for name, term in ours.items()):
        yield not_made("loss weights", "the same batch gives other losses each time")
        return
    checks = [
        _close(f"weight of {name}", live.settings.weight(name), theirs[name] / term)
        for name, term in ours.items()
        if term and name in theirs
    ]
    shown = [check for check in checks if check.expected != "1" or not check.passed]
    yield from shown
    yield _check("other loss terms at weight 1", len(ours) - len(shown), len(theirs) - len(shown))


def _check(name: str, expected: object, found: object) -> Check:
    return Check(name=name, expected=str(expected), found=str(found), passed=expected == found)


def _close(name: str, expected: float, found: float) -> Check:
    passed = math.isclose(expected, found, rel_tol=EXACT)
    return Check(name=name, expected=f"{expected:.4g}", found=f"{found:.4g}", passed=passed)
