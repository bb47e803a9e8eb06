"""Phrases that the terminal and the HTML report share."""

import shlex
from pathlib import Path

from amptune.formats.yaml_text import inline
from amptune.spec import Settings
from amptune.study.records import Result

OUTCOME_COLOURS = {
    "stable": "green",
    "unstable": "red",
    "inconclusive": "yellow",
    "diverged": "red",
    "not-learning": "yellow",
    "rank-fault": "red",
    "out-of-memory": "magenta",
    "hang": "magenta",
    "crash": "magenta",
    "untested": "blue",
}


def settings_line(settings: Settings) -> str:
    parts = [settings.precision, f"lr {settings.lr:.3g}", f"batch {settings.batch_size}"]
    parts += [f"{settings.gpus} GPUs"] * (settings.gpus > 1)
    parts += [f"{key} x{value:.3g}" for key, value in settings.loss_weights.items()]
    return " ".join([*parts, *(f"{key}={inline(value):.30}" for key, value in settings.overrides.items())])


def tested_line(result: Result) -> str:
    tested = result.tested
    ranks = f" on {tested.ranks} ranks" if tested.ranks > 1 else ""
    return (
        f"up to {tested.steps} steps{ranks}, {tested.seeds} seed{'s' * (tested.seeds != 1)}, peak rate "
        f"{tested.peak_lr:.3g}; of {tested.dataset_size} samples, {tested.samples_scanned} scanned for hard ones "
        f"and {tested.samples_swept} swept"
    )


def backend_line(result: Result) -> str:
    if result.backend == "cuda":
        return f"measured on {result.machine.hardware}"
    return "CUDA autocast emulated on the CPU; nothing was measured on a GPU"


def memory_label(result: Result) -> str:
    return "peak GB (measured)" if result.backend == "cuda" else "tensor GB (counted)"


def command_line(result: Result, study: Path) -> str | None:
    """How to train with the result: a shell command for a framework, a line of Python otherwise."""
    if result.command is not None:
        return result.command.replace("{study}", shlex.quote(str(study)))
    if result.status == "stable" and result.files and result.config and result.config.fp32:
        return f"amptune.apply(model, {str(study / 'fp32_allowlist.yaml')!r})"
    return None
