import sys

import pytest
import torch

import amptune
from amptune.diagnosis.probe import probe
from amptune.diagnosis.twin import Twins
from amptune.emulation.backend import Backend
from amptune.runtime.state import seed_everything
from amptune.spec import Settings
from amptune.study.plan import Plan
from amptune.trial.run import Trial
from amptune.trial.scan import scan
from amptune.trial.warmup import Warmup
from amptune.workloads.steps import batches
from amptune.workloads.steps.live_task import LiveTask
from tests.conftest import python
from tests.corpus.cases import FOLDER

sys.path.insert(0, str(FOLDER))
import healthy
import not_precision
import overflowing
import parts


def live_task(factory, **settings):
    seed_everything(0)
    return LiveTask(
        factory(), Settings(**{"precision": "fp16", "lr": 0.01, "batch_size": 16, **settings}), Backend.detect()
    )


def test_watching_and_probing_leave_the_training_bit_identical():
    watched = live_task(healthy.noisy_labels)  # with dropout and BatchNorm
    trial = Trial(watched, Plan(stage="allowlist", settings=watched.settings, steps=12, seed=0, probe=True), ())
    trained = []
    trial.reporter.step = lambda entry: trained.append(entry.losses["ce"])
    assert trial.run().stable

    plain = live_task(healthy.noisy_labels)
    optimizer, scaler, losses = plain.optimizer(), plain.backend.scaler(plain.mode), []
    for batch_id, _ in zip(batches.stream(plain.task, 16, 0, 1, 0), trained):
        optimizer.zero_grad()
        with plain.backend.arithmetic(plain.mode):
            loss = plain.forward(plain.load(batch_id), plain.mode)["ce"]
            scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
    assert losses == trained
    assert all(map(torch.equal, plain.model.parameters(), watched.model.parameters()))


def test_lazy_modules_get_their_shapes_before_the_trial():
    layers = torch.nn.LazyLinear(8), torch.nn.LazyBatchNorm1d(), torch.nn.LazyLinear(4)
    live = live_task(lambda: parts.task(torch.nn.Sequential(*layers), parts.regression()))
    assert Trial(live, Plan(stage="allowlist", settings=live.settings, steps=3, seed=0, probe=True), ()).run().stable


def test_a_long_warm_up_is_compressed_and_reaches_the_full_rate():
    warmup = Warmup.of(live_task(not_precision.behind_warmup, lr=0.5))
    shares = [warmup.share(step, 50) for step in range(50)]
    assert len(warmup.shape) == 1000 and warmup.peaks == pytest.approx((0.5,))
    assert shares == sorted(shares) and shares[0] == pytest.approx(1e-3) and shares[20:] == [1] * 30


@pytest.mark.parametrize(
    ("factory", "index"),
    [(not_precision.empty_target, 77), (not_precision.zero_width_box, 431), (overflowing.rare_outlier, 1234)],
)
def test_the_scan_finds_the_odd_sample(factory, index):
    found = scan(factory(), seconds=60, seed=0)
    assert index in [group.samples[0] for group in found.hard]


def test_the_scan_stops_in_time_and_says_how_far_it_got():
    assert scan(overflowing.rare_outlier(), seconds=0, seed=0).scanned == 1


@pytest.mark.parametrize("layers", [4, 40])
def test_repeated_layers_fold_into_one_pattern_in_few_replays(layers):
    live = live_task(lambda: overflowing.loud_projection(layers))
    steps = live.steps(live.snapshot(), [next(batches.random_batches(256, 16, 0))])
    assert list(map(str, probe(steps, Twins(live.mode), silent=False).cure.regions)) == ["module part.*.wo"]
    assert live.passes <= 10


def test_two_gloo_ranks_give_the_gradients_of_the_joined_batch(tmp_path):
    code = f"""
import os, sys, torch
from pathlib import Path
sys.path.insert(0, {str(FOLDER)!r})
import tuning
from amptune.emulation.backend import Backend
from amptune.spec import Settings
from amptune.trial import ranks
from amptune.workloads.steps import batches
from amptune.trial.health import FixedBatches
from amptune.trial.loop import Loop
from amptune.trial.warmup import Warmup
from amptune.workloads.steps.live_task import LiveTask

def gradients(gpus, rank):
    torch.manual_seed(0)
    live = LiveTask(tuning.plain(), Settings(precision="fp32", lr=0.1, batch_size=8, gpus=gpus), Backend.detect())
    if gpus > 1:
        ranks.join(Path("meet"), rank, gpus, live.backend)
    level = FixedBatches(live, [batches.BatchId((0, 1), 0)])
    Loop(live, Warmup.of(live), level, 1, 0, ranks=ranks.Ranks(live) if gpus > 1 else None).advance()
    return torch.cat([p.grad.flatten() for p in live.model.parameters()]).cpu()

torch.set_num_threads(1)
if child := os.fork():
    together, alone = gradients(2, 0), gradients(1, 0)
    os.waitpid(child, 0)
    print(float((together - alone).norm() / alone.norm()))
else:
    gradients(2, 1)
    os._exit(0)
"""
    assert float(python(code, cwd=tmp_path)) < 1e-6


@pytest.mark.parametrize(("field", "value"), [("model", None), ("dataset", iter([])), ("dataset", []), ("losses", {})])
def test_a_task_names_its_bad_field(field, value):
    fields = {"model": torch.nn.ReLU(), "dataset": [1], "losses": print, "optimizer": print}
    with pytest.raises(amptune.AmptuneError, match=f"Task.{field}"):
        amptune.Task(**{**fields, field: value})
