"""What a launcher must do."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from amptune.study.records import Machine


class Lost(Exception):
    """The job was taken away (pre-empted, cancelled, its node gone). It says nothing of the trial."""


class Running(Protocol):
    """It is asked a hundred times a second, unless it has a `poll_seconds`, or a `wait()` to call in between."""

    def exits(self) -> list[int | None]:
        """Each rank's exit status, negative for a signal, None while it runs. May raise `Lost`."""

    def dump_stacks(self) -> None:
        """Have each rank write where it is into its log."""


class Launcher(Protocol):
    def adapt(self, machine: Machine, modules: Sequence[str]) -> Machine:
        """Learn what inspection found; returns the machine with the rank count that this launcher can run."""

    def launch(self, folder: Path, ranks: int) -> AbstractContextManager[Running]:
        """Start the job in `folder`. When the context ends, none of its processes is left."""

    def close(self) -> None: ...
