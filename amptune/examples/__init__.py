"""The built-in workload, which needs no download."""

from importlib.resources import files
from pathlib import Path

from amptune.formats.files import write_new


def write_example(folder: Path) -> Path:
    return write_new(folder / "base.yaml", files(__name__).joinpath("shapes.yaml").read_text("utf-8"))
