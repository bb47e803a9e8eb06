"""Give a function that a spec holds as an object a name by which a trial's process can find it."""

import hashlib
import linecache
import pickle
import sys
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any

from amptune.errors import AmptuneError
from amptune.formats.files import replacing
from amptune.spec.model import PICKLED


def reference_to(function: Callable[..., Any], key: str, folder: Path) -> str:
    """Its import path. One that has none, as in a notebook, is pickled into `folder` with all that it uses."""
    import cloudpickle

    module, name = getattr(function, "__module__", "__main__"), getattr(function, "__qualname__", "")
    home = sys.modules.get(module)
    found = reduce(lambda owner, part: getattr(owner, part, None), name.split("."), home)
    if module != "__main__" and found is function and getattr(home, "__spec__", None):
        return f"{module}:{name}"
    try:
        code = cloudpickle.dumps(function)
    except Exception as error:
        raise AmptuneError(
            f"workload.{key} uses something that cannot be sent to a trial's process ({error}): "
            "create that inside the function"
        ) from error
    # A notebook's cells are in no file, and findings quote their lines.
    cells = {file: entry for file, entry in linecache.cache.items() if entry[1:2] == (None,) and file.encode() in code}
    data = pickle.dumps((code, cells))
    file = folder.absolute() / f"{hashlib.sha256(data).hexdigest()[:16]}{PICKLED}"
    with replacing(file) as stream:
        stream.write(data)
    return f"{file}:{name if name.isidentifier() else key}"
