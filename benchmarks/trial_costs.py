"""What a trial costs to start, and a diagnosis in replays and memory: `python -m benchmarks.trial_costs SUBJECT...`"""

import multiprocessing
import re
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

import torch

import amptune
from amptune.commands.workload import inspect
from amptune.diagnosis import probe
from amptune.diagnosis.replay.weights import Weights
from amptune.emulation.backend import Backend
from amptune.jobs.job import Job
from amptune.jobs.launchers.local import LocalLauncher
from amptune.jobs.supervisor import Supervisor
from amptune.jobs.worker.execute import keep_freed_memory, open_workload
from amptune.spec import Spec, load_spec
from amptune.study.facts import Facts
from amptune.study.plan import Plan
from amptune.trial.trial import Trial
from amptune.tuning.plans import Plans
from benchmarks import plain, subjects
from benchmarks.cold import ColdLauncher
from tests.corpus.cases import write_spec


def start_seconds(supervisor: Supervisor, spec: Spec, facts: Facts, folder: Path) -> float:
    """A trial of no steps: the process, the user's imports, the model and the dataset."""
    job = Job(kind="trial", spec=spec, facts=facts, plan=Plans(spec, 0).control(facts.base))
    timings = []
    for _ in range(3):
        began = time.monotonic()
        assert supervisor.run(job, folder).record.stable
        timings.append(time.monotonic() - began)
    return statistics.median(timings)


def peak_megabytes() -> float:
    return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def train_in_fp32(spec_file: Path) -> tuple[float, float]:
    """The peak memory, and how much of it the imports took."""
    spec = load_spec(spec_file)[0]
    open_workload(spec.workload, Backend.detect().device).load()
    torch.optim.SGD([torch.zeros(1)], 1.0)  # the first optimizer imports much of torch
    imports = peak_megabytes()
    plain.run(plain.live_task(spec_file, precision="fp32"), subjects.BUDGET["steps"])
    return peak_megabytes(), imports


def diagnose(spec: Path, facts: Facts | None = None) -> tuple[float, int, int, int]:
    """The peak memory, the replays that the search for regions took, the faults, and the modules."""
    keep_freed_memory()
    Weights.lends = True  # as in a job
    live, replays = plain.live_task(spec), []
    plan = Plan(
        stage="allowlist",
        settings=live.settings,
        steps=subjects.BUDGET["steps"],
        seed=0,
        probe=True,
        sweep_seconds=subjects.BUDGET["scan_seconds"],
    )
    extend = probe.extend

    def counted(*args: object) -> object:
        before = live.passes
        cure = extend(*args)
        replays.append(live.passes - before)
        return cure

    probe.extend = counted
    record = Trial(live, plan, facts.hard if facts else ()).run()
    assert record.stable and record.added, record.findings
    faults = sum(finding.severity == "fault" for finding in record.findings)
    return peak_megabytes(), sum(replays), faults, len(list(live.model.modules()))


def coordinate(folder: Path, trials: int) -> float:
    spec = write_spec(folder, "tuning:plain", budget={"trials": trials}, space={"lr": {"low": 1e-4, "high": 1e-2}})
    amptune.search(spec, folder / "study")
    return peak_megabytes()


def alone(function: Callable, *args: object) -> object:
    """In a process of its own, so that the peak is its own."""
    with multiprocessing.get_context("spawn").Pool(1, torch.set_num_threads, (1,)) as pool:
        return pool.apply(function, args)


def measure(spec_file: Path, subject: subjects.Subject) -> Iterator[tuple[str, str]]:
    spec, folder = load_spec(spec_file)[0], spec_file.parent
    with closing(LocalLauncher()) as launcher:
        facts = inspect(spec, None, Supervisor(launcher), folder, scan=True)
        warm = start_seconds(Supervisor(launcher), spec, facts, folder / "warm")
    cold = start_seconds(Supervisor(ColdLauncher()), spec, facts, folder / "cold")
    yield "starting a trial", f"{warm:.2f} s forked, {cold:.2f} s cold ({warm / cold:.3f})"
    (peak, replays, faults, _), (fp32, imports) = alone(diagnose, spec_file, facts), alone(train_in_fp32, spec_file)
    yield "replays", f"{replays} for {faults} faults"
    yield "peak memory", f"{peak:.0f} MB in a diagnosis, {fp32:.0f} MB in fp32 training ({peak / fp32:.2f})"
    yield f"less {imports:.0f} MB of imports", f"{(peak - imports) / (fp32 - imports):.2f}"
    if subject is subjects.SUBJECTS["shapes"]:  # these two need no large model
        for layers in (4, 40):
            deep = write_spec(folder / "deep", "overflowing:loud_projection", {"overrides": {"layers": layers}})
            _, replays, faults, modules = alone(diagnose, deep)
            yield f"replays with {modules} modules", f"{replays} for {faults} faults"
        for trials in (6, 60):
            yield (
                f"the coordinator's peak over {trials} trials",
                f"{alone(coordinate, folder / str(trials), trials):.0f} MB",
            )


if __name__ == "__main__":
    subjects.report(measure)
