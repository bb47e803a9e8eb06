"""Find a mixed-precision config that trains as fp32 does.

Names load on first use: `apply` and `Guard` run inside real training jobs and must not pull in
Optuna or pandas, and `trials` and `compare` must work without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from amptune.errors import AmptuneError
from amptune.version import VERSION as __version__

if TYPE_CHECKING:
    from amptune.precision.regions import apply as apply
    from amptune.tuning.api import diagnose as diagnose
    from amptune.tuning.api import search as search
    from amptune.tuning.verification import verify as verify
    from amptune.workloads.task import Task as Task

_HOMES = {
    "Task": "amptune.workloads.task",
    "apply": "amptune.precision.regions",
    "diagnose": "amptune.tuning.api",
    "verify": "amptune.tuning.verification",
    "search": "amptune.tuning.api",
}

__all__ = ["AmptuneError", "__version__"]
__all__ += list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'amptune' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted(__all__)
