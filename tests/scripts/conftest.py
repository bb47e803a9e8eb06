import pytest

import amptune
from tests.scripts.writing import write
from tests.standin.conftest import device as device
from tests.standin.conftest import launcher as launcher


@pytest.fixture
def search(tmp_path, launcher):
    def run(source, on=launcher, **keys):
        return amptune.search(write(tmp_path / "project", source, **keys), tmp_path / "study", launcher=on, fresh=True)

    return run


@pytest.fixture
def diagnose(tmp_path, launcher):
    return lambda source, **keys: amptune.diagnose(write(tmp_path / "project", source, **keys), launcher=launcher)
