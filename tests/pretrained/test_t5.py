import pytest

import amptune
from tests.corpus.cases import PRETRAINED


@pytest.mark.parametrize("case", PRETRAINED, ids=lambda case: case.name)
def test_the_right_answer(case, tmp_path, launcher):
    result = amptune.search(
        case.spec(tmp_path, budget={"steps": 2, "scan_seconds": 2}), tmp_path / "study", launcher=launcher
    )
    assert case.mistakes(result) == [], result.findings
    if case.cured:  # no more in fp32 than the known cure, every `wo`
        assert all(region.target.endswith(".DenseReluDense.wo") for region in result.config.fp32)
