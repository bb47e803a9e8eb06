"""Every fault of the corpus, and each healthy workload in one precision. benchmarks/corpus.py runs more seeds."""

import pytest

import amptune
from tests.corpus.cases import CURED, HEALTHY, LOOK_ALIKES, NOT_PRECISION


@pytest.mark.parametrize(
    "case", CURED + NOT_PRECISION + HEALTHY[::4] + HEALTHY[3::4] + LOOK_ALIKES, ids=lambda case: case.name
)
def test_the_right_answer(case, tmp_path, launcher):
    result = amptune.search(case.spec(tmp_path, budget={"scan_seconds": 60}), tmp_path / "study", launcher=launcher)
    assert case.mistakes(result) == [], result.findings
    assert (tmp_path / "study" / "fp32_allowlist.yaml").exists() == (result.status == "stable")
    if result.status == "stable":
        assert result.tested.samples_swept == result.tested.samples_scanned == result.tested.dataset_size
