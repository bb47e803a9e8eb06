"""A study folder. Reading one runs no code from it, and works while a search is writing it."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from amptune.errors import AmptuneError
from amptune.formats.files import check_format, write_text
from amptune.study.records import FORMAT, Manifest, Result, StepLog, TrialRecord

Stored = TypeVar("Stored", bound=BaseModel)

STEPS = "steps.jsonl"
STABLE_FILE = "stable.yaml"


@dataclass(frozen=True)
class StudyFolder:
    path: Path

    @classmethod
    def existing(cls, path: str | Path) -> "StudyFolder":
        folder = cls(Path(path).expanduser())
        if not (folder.manifest_file.is_file() or folder.result_file.is_file()):
            raise AmptuneError(f"{path} is not a study: give the folder that `amptune search` wrote")
        return folder

    @property
    def manifest_file(self) -> Path:
        return self.path / "study.json"

    @property
    def result_file(self) -> Path:
        return self.path / "result.json"

    @property
    def journal_file(self) -> Path:
        return self.path / "journal.log"

    def trial_folder(self, number: int) -> Path:
        return self.path / "trials" / f"{number:04d}"

    def manifest(self) -> Manifest | None:
        return load(self.manifest_file, Manifest) if self.manifest_file.is_file() else None

    def result(self) -> Result | None:
        return load(self.result_file, Result) if self.result_file.is_file() else None

    def trials(self) -> list[TrialRecord]:
        """The finished trials, in order."""
        records = (load(file, TrialRecord) for file in self.path.glob("trials/*/trial.json"))
        return sorted(records, key=lambda record: record.number)

    def steps(self, number: int) -> list[StepLog]:
        return read_steps(self.trial_folder(number))

    def save_trial(self, record: TrialRecord) -> None:
        save(self.trial_folder(record.number) / "trial.json", record)


def save(path: Path, record: BaseModel) -> None:
    write_text(path, record.model_dump_json(indent=1) + "\n")


def load(path: Path, kind: type[Stored]) -> Stored:
    try:
        data = json.loads(path.read_bytes())
        if isinstance(data, dict) and "format" in kind.model_fields:
            check_format(data.get("format"), FORMAT, path)
        return kind.model_validate(data)
    except AmptuneError:
        raise
    except ValidationError as error:
        first = error.errors()[0]
        raise AmptuneError(f"{path} is damaged: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    except (OSError, ValueError, RecursionError) as error:
        raise AmptuneError(f"{path} cannot be read: {error}") from None


def read_steps(folder: Path) -> list[StepLog]:
    """A trial's steps so far. The last line may be half written."""
    try:
        lines = (folder / STEPS).read_bytes().splitlines()
    except OSError:
        return []
    steps = []
    for line in lines:
        try:
            steps.append(StepLog.model_validate_json(line))
        except ValidationError:
            break
    return steps
