"""What each part costs, as ratios of alternating timings within one run: `python -m benchmarks.costs WORKLOAD...`"""

import itertools
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import amptune
from amptune.formats.allowlist import Region
from amptune.trial import data
from amptune.trial.health import LossLevel
from amptune.trial.loop import Training
from amptune.trial.ramp import Ramp
from amptune.worker.execute import keep_freed_memory
from benchmarks import plain
from tests.corpus.cases import PRETRAINED
from tests.frameworks import coco, shrunk


def _detector(name: str, size: int) -> Callable[[Path], Path]:
    return lambda folder: shrunk.write_spec(shrunk.mmdet_config(name, folder, coco.generate(folder / "coco"), size))


def _full_retinanet(folder: Path) -> Path:
    """The stock ResNet-50 model, unshrunk."""
    spec = _detector("retinanet", 320)(folder)
    lines = (folder / "retinanet.py").read_text().splitlines()
    lines[1] = (
        "model = dict(backbone=dict(init_cfg=None, norm_eval=False))\noptim_wrapper = dict(optimizer=dict(lr=1e-5))"
    )
    (folder / "retinanet.py").write_text("\n".join(lines))
    return spec


WORKLOADS = {  # the spec, and the region that cures it
    "shapes": (lambda folder: Path("configs/shapes.yaml"), Region("function", "amptune.examples.shapes.set_loss")),
    "flan-t5-small": (PRETRAINED[0].spec, Region("module", "encoder.block.*.layer.1.DenseReluDense.wo")),
    "mask2former": (
        _detector("mask2former", 192),
        Region("function", "mmdet.models.dense_heads.mask2former_head.Mask2FormerHead._loss_by_feat_single"),
    ),
    "retinanet-r50": (_full_retinanet, None),
}


def ratio(subject: Iterator, reference: Iterator, seconds: float = 12.0) -> float:
    """The median ratio of one step of each, taken in turn so that both meet the same machine."""
    ratios, deadline = [], time.monotonic() + seconds
    while len(ratios) < 6 or time.monotonic() < deadline:
        timings = []
        for steps in (subject, reference):
            began = time.process_time()
            next(steps)
            timings.append(time.process_time() - began)
        ratios.append(timings[0] / timings[1])
    return statistics.median(ratios[1:])


def share_of_step(steps: Iterator, spent: list[float], count: int = 6) -> float:
    """For costs below the noise between steps: the time that `timed` gathers, over the rest."""
    next(steps)
    spent.clear()
    began = time.process_time()
    for _ in itertools.islice(steps, count):
        pass
    return sum(spent) / (time.process_time() - began - sum(spent))


def timed(function: Callable, spent: list[float]) -> Callable:
    def call(*args: object) -> object:
        began = time.process_time()
        try:
            return function(*args)
        finally:
            spent.append(time.process_time() - began)

    return call


def guard_cost(spec: Path, folder: Path) -> float:
    rig, spent = plain.rig_for(spec, precision="fp32"), []
    guard = amptune.Guard(rig.model, folder / "guard")
    guard.begin = timed(guard.begin, spent)
    return share_of_step(plain.losses(rig, around=guard.step, check=timed(guard.check, spent)), spent)


def measure(spec: Path, region: Region) -> Iterator[tuple[str, str]]:
    def fp32() -> Iterator:
        return plain.losses(plain.rig_for(spec, precision="fp32"))

    rig = plain.rig_for(spec, precision="fp32")
    training = Training(rig, Ramp(), LossLevel(rig, [data.Draw((0, 1), 0)]), 10**6, 0)
    yield "health checks", f"{ratio((training.advance() for _ in itertools.count()), fp32()) - 1:+.1%}"
    half = plain.losses(plain.rig_for(spec, precision="fp16", fp32=(region,)))
    yield "emulated fp16 step over fp32", f"{ratio(half, fp32()):.2f}"


def main() -> None:
    keep_freed_memory()
    for name in sys.argv[1:]:
        with TemporaryDirectory() as folder:
            write, region = WORKLOADS[name]
            spec = write(Path(folder))
            print(f"RESULT {name}: guard {guard_cost(spec, Path(folder)):.2%}", flush=True)
            for label, figure in measure(spec, region) if region else ():
                print(f"RESULT {name}: {label} {figure}", flush=True)


if __name__ == "__main__":
    main()
