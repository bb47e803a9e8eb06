from tests.scripts.conftest import device, diagnose, launcher, search  # noqa: F401
