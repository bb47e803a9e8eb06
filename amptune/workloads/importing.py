"""Import the function that a spec names."""

import importlib
import sys
from pathlib import Path
from typing import Any

from amptune.errors import AmptuneError, suggest
from amptune.spec.model import file_of


def import_object(reference: str, key: str) -> Any:
    """`task.py:build` or `pkg.mod:build`.

    A file is imported under its own name, from its own folder, so that the allowlist entries that name it
    resolve in the user's real run too.
    """
    module_name, _, name = reference.rpartition(":")
    file = file_of(reference)
    if file is not None:
        module_name = file.stem
        if "." in module_name:
            raise AmptuneError(f"{key}: {file.name} cannot be imported; rename it without the extra dot")
        if sys.path[0] != str(file.parent):
            sys.path.insert(0, str(file.parent))
            importlib.invalidate_caches()
    found = importlib.import_module(module_name)
    if file is not None and Path(getattr(found, "__file__", None) or "").resolve() != file.resolve():
        raise AmptuneError(f"{key}: {file.name} has the name of another module, {module_name!r}; rename it")
    for part in name.split("."):
        if not hasattr(found, part):
            known = [n for n, v in vars(found).items() if callable(v) and not n.startswith("_")]
            raise AmptuneError(f"{key}: {module_name} has no {part!r}; {suggest(part, known)}")
        found = getattr(found, part)
    if not callable(found):
        raise AmptuneError(f"{key}: {name} is a {type(found).__name__}, not a function")
    return found
