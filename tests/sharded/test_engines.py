"""FSDP's wrapper class, both engines through each trainer and launcher, and public models."""

import pytest

import amptune
from tests.sharded.project import TORCHRUN, last_epoch, spec, watched
from tests.training.scripts import blamed, faults

pytestmark = pytest.mark.engines
ACCELERATE = "accelerate launch --num_processes 2 --mixed_precision fp16"


@pytest.mark.parametrize(
    "command",
    [
        f"{TORCHRUN} train.py wrapper --gain 3000",
        f"{TORCHRUN} train.py zero1 --gain 3000 --accumulate 2",
        f"{TORCHRUN} trainers.py transformers zero2",
        f"{TORCHRUN} trainers.py transformers fsdp2",
        f"{ACCELERATE} --use_fsdp trainers.py accelerate fsdp",
        f"{ACCELERATE} --use_deepspeed --zero_stage 3 trainers.py accelerate zero3",
        f"{TORCHRUN} trainers.py lightning fsdp1",
        f"{TORCHRUN} trainers.py lightning zero2",
    ],
)
def test_the_norm_is_named_cured_and_confirmed(tmp_path, launcher, command):
    result = amptune.search(spec(tmp_path, command), tmp_path / "study", launcher=launcher)
    assert (result.status, blamed(result), result.tested.ranks) == ("stable", {("overflow", "norm")}, 2)


def test_a_real_run_under_the_wrapper_class_is_cured(tmp_path):
    losses, said = watched(tmp_path, "wrapper --gain 3000")
    assert "cured by keeping module blocks.*.norm in fp32" in said and last_epoch(losses) < losses[0] / 10


@pytest.mark.parametrize("bits", [4, 8])
def test_qlora_is_stable(tmp_path, launcher, bits):
    result = amptune.search(spec(tmp_path, f"python qlora.py {bits}"), tmp_path / "study", launcher=launcher)
    assert result.status == "stable"


def test_flan_t5_under_trainer_and_deepspeed_gets_its_line_and_its_cure(tmp_path, launcher):
    result = amptune.diagnose(spec(tmp_path, "deepspeed --num_gpus 1 flan_t5.py"), quick=True, launcher=launcher)
    assert result.base.precision == "master-fp16"
    assert all(fault.file.endswith("modeling_t5.py") and fault.cured_by for fault in faults(result))
    assert "overflow" in {fault.kind for fault in faults(result)}


@pytest.mark.parametrize("engine", ["fully_shard", "zero3"])
def test_a_larger_script_with_checkpoints_and_tied_weights(tmp_path, launcher, engine):
    source = spec(tmp_path, f"{TORCHRUN} transformer.py {engine} --spike-at 0", steps=12)
    result = amptune.search(source, tmp_path / "study", launcher=launcher)
    assert (result.status, blamed(result)) == ("stable", {("overflow", "gate")})
    assert all(region.target.endswith(".gate") for region in result.config.fp32)
    assert all(finding.severity == "fault" for finding in result.findings)
