"""Studies as reports see them: finished, running or interrupted."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from amptune.study.folder import StudyFolder
from amptune.study.records import Machine, Result, TrialRecord


@dataclass(frozen=True)
class Study:
    folder: StudyFolder
    label: str
    machine: Machine
    result: Result | None

    @cached_property
    def trials(self) -> list[TrialRecord]:
        return self.folder.trials()

    @cached_property
    def winner(self) -> TrialRecord | None:
        number = self.result.trial if self.result and self.result.status == "stable" else None
        return next((record for record in self.trials if record.number == number), None)

    @cached_property
    def weight_keys(self) -> set[str]:
        return {key for record in self.trials for key in record.settings.loss_weights}


def load_studies(paths: Sequence[Path]) -> Iterator[Study]:
    """One at a time. Each goes by its name; where names clash, by its folder's, and then by its path."""
    heads = []
    for path in {path.expanduser().resolve(): path for path in paths}.values():
        folder = StudyFolder.existing(path)
        result, manifest = folder.result(), folder.manifest()
        name, machine = (result.name, result.machine) if result else (manifest.name, manifest.facts.machine)  # type: ignore[union-attr]
        heads.append((folder, machine, result, [name, folder.path.resolve().name, str(path)]))
    level = next(n for n in range(3) if n == 2 or max(Counter(head[3][n] for head in heads).values()) == 1)
    for folder, machine, result, labels in heads:
        yield Study(folder, labels[level], machine, result)
