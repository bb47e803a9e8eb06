"""From a workload and its settings to a rig."""

from collections.abc import Callable

from amptune.precision.backend import Backend
from amptune.precision.state import seed_everything
from amptune.spec import Settings
from amptune.trial.rig import Rig
from amptune.workloads.protocol import Workload


def build_rig(
    workload: Workload, settings: Settings, seed: int, backend: Backend, heartbeat: Callable[[], None], rank: int = 0
) -> Rig:
    """Every rank builds from the same seed, and then draws its own random numbers."""
    workload.check(settings)  # imports the user's code, which may set a seed of its own
    seed_everything(seed)
    rig = Rig(workload.build(settings), settings, backend, heartbeat)
    seed_everything(seed + 7919 * (rank + 1))
    return rig
