"""The old home of the launchers, which programs may still import."""

from amptune.launch.local import LocalLauncher
from amptune.launch.protocol import Launcher, Lost, Running

__all__ = ["Launcher", "LocalLauncher", "Lost", "Running"]
