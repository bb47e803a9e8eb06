"""Device memory of a whole search over a plain fp16 step's, counted on the stand-in GPU.

`python -m tests.standin python -m benchmarks.memory SUBJECT CARD...`, where each card is a multiple of the plain step.
"""

import multiprocessing
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import yaml

import amptune
from benchmarks import plain

CURE = [{"module": "encoder.block.*.layer.1.DenseReluDense.wo"}]
SUBJECTS = {
    "detector": {"lr": 0.02, "batch_size": 8},
    "flan_t5_small": {"lr": 1e-4, "batch_size": 4, "fp32": CURE},
}
BUDGET = {"steps": 2, "scan_seconds": 1}
MB = 2**20


@contextmanager
def card(size: float, peaks: Path) -> Iterator[None]:
    """The processes that start meanwhile have a card of `size` bytes, and add their peaks to a file."""
    os.environ.update(STANDIN_MEMORY=str(int(size)), STANDIN_PEAKS=str(peaks))
    try:
        yield
    finally:
        del os.environ["STANDIN_MEMORY"], os.environ["STANDIN_PEAKS"]


def highest(peaks: Path) -> int:
    return max(map(int, peaks.read_text().split()))


def train(spec: Path) -> None:
    """Long enough for the loss scale to settle, since a skipped step makes no optimizer state."""
    live = plain.live_task(spec)
    first = (weight := next(iter(live.parameters.values()))).detach().cpu()
    steps = plain.losses(live)
    while weight.detach().cpu().equal(first):
        next(steps)
    next(steps)


def measure(name: str, cards: list[float], folder: Path) -> Iterator[str]:
    workload = {"kind": "torch", "factory": f"benchmarks.memory_tasks:{name}"}
    base = {"precision": "fp16", **SUBJECTS[name]}
    (spec := folder / "base.yaml").write_text(yaml.safe_dump({"workload": workload, "base": base, "budget": BUDGET}))
    with card(2**40, folder / "plain"):
        (child := multiprocessing.get_context("fork").Process(target=train, args=[spec])).start()
        child.join()
    if child.exitcode:
        sys.exit("the plain training failed")
    yield f"a plain step: {(step := highest(folder / 'plain')) / MB:.0f} MB"
    for size in cards:
        study = folder / f"study-{size}"
        with card(size * step, peaks := folder / f"search-{size}"):
            result = amptune.search(spec, study, progress=None)
        kinds = [finding.kind for finding in result.findings]
        yield f"card {size}: search {highest(peaks) / step:.2f}, {result.config}, findings {kinds}, {result.untested}"
        if result.config is not None:
            with card(size * step, peaks := folder / f"verify-{size}"):
                checks = amptune.verify(study, steps=BUDGET["steps"]).checks
            yield f"card {size}: verify {highest(peaks) / step:.2f}, {[(c.found, c.passed) for c in checks]}"


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        for line in measure(sys.argv[1], [float(size) for size in sys.argv[2:]], Path(scratch)):
            print(f"RESULT {sys.argv[1]}: {line}", flush=True)
