"""Open a study folder for one search: alone, and only if it is a study of the same thing."""

import fcntl
import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from amptune.errors import AmptuneError
from amptune.spec import Spec
from amptune.spec.model import file_of
from amptune.study import folder as study_folder
from amptune.study.folder import StudyFolder
from amptune.study.records import Facts, Manifest

DIGEST = "the contents of "  # in study.json, a key that starts so holds the digest of a file


@contextmanager
def exclusively(folder: Path) -> Iterator[None]:
    """The kernel drops this lock when its holder dies, so it is never stale."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("a")
    except OSError as error:
        raise AmptuneError(f"cannot write the study to {folder}: {error.strerror}") from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise AmptuneError(f"another search is running in {folder}: wait for it, or give another --out") from None
        yield


def digest(file: Path) -> str:
    hashed = hashlib.sha256()
    try:
        with file.open("rb") as stream:
            while block := stream.read(1 << 20):
                hashed.update(block)
    except OSError as error:
        raise AmptuneError(f"cannot read {file}: {error.strerror}") from error
    return hashed.hexdigest()[:16]


def identity(spec: Spec) -> dict[str, Any]:
    """The spec as dotted keys, without its budget. Files count by name and contents, so folders may move."""
    flat = _flatten(spec.model_dump(mode="json", exclude={"budget", "slurm"}, exclude_defaults=True))
    for key, value in spec.workload:
        file = value and (file_of(value) if key in ("factory", "setup") else Path(value))
        if file and file.is_absolute():
            flat[f"workload.{key}"] = value.removeprefix(f"{file.parent}/")
            flat[DIGEST + file.name] = digest(file)
    return flat


def earlier_manifest(folder: StudyFolder, spec: Spec) -> Manifest | None:
    """The study that this search goes on with. One without a finished trial has nothing to lose."""
    manifest = folder.manifest()
    folder.result()  # refuses a newer format
    if not folder.trials():
        folder.journal_file.unlink(missing_ok=True)
        return None
    if manifest is None:
        raise AmptuneError(f"{folder.path} has trials but no study.json: give another --out")
    differences = _differences(manifest.identity, identity(spec))
    for key in ("trials", "steps", "memory_gb"):
        old, new = (getattr(budget, key) or float("inf") for budget in (manifest.budget, spec.budget))
        if new < old:
            differences.append(f"budget.{key}: was {old}, is now {new} (a budget may only grow)")
    _refuse(folder, differences)
    return manifest


def record_study(folder: StudyFolder, spec: Spec, facts: Facts, earlier: Manifest | None) -> Facts:
    """Write `study.json`. A resumed search keeps the earlier scan, on which its trials were based."""
    if earlier is not None:
        then, now = ({**{DIGEST + k: v for k, v in f.sources.items()}, **_setting(f)} for f in (earlier.facts, facts))
        _refuse(folder, _differences(then, {key: now.get(key, value) for key, value in then.items()}))
        facts = earlier.facts.model_copy(update={"seconds": facts.seconds, "machine": facts.machine})
    manifest = Manifest(name=spec.name, identity=identity(spec), budget=spec.budget, facts=facts)
    study_folder.save(folder.manifest_file, manifest)
    return facts


def _setting(facts: Facts) -> dict[str, Any]:
    return {
        "backend": facts.machine.backend,
        "dataset size": facts.dataset_size,
        "torch": facts.machine.versions.get("torch"),
    }


def _flatten(data: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in data.items():
        flat.update(_flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value})
    return flat


def _differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    def shown(values: dict[str, Any], key: str) -> str:
        return json.dumps(values[key], ensure_ascii=False) if key in values else "not set"

    return [
        f"{key} changed" if key.startswith(DIGEST) else f"{key}: was {shown(old, key)}, is now {shown(new, key)}"
        for key in {**old, **new}
        if shown(old, key) != shown(new, key)
    ]


def _refuse(folder: StudyFolder, differences: list[str]) -> None:
    if differences:
        listed = "".join(f"\n  {line}" for line in differences)
        raise AmptuneError(
            f"{folder.path} holds a study of something else:{listed}\n"
            "Undo the change to resume it, or give another --out (or delete the folder) to start afresh."
        )
