"""What each part adds to a training step: `python -m benchmarks.step_costs SUBJECT...`"""

import itertools
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

import amptune
from amptune.formats.allowlist import Region
from amptune.jobs.worker.execute import keep_freed_memory
from amptune.runtime import regions
from amptune.training.events import Course
from amptune.trial.watch import Watch
from benchmarks import plain, subjects

SECONDS = 12.0


def ratio(subject: Iterator, reference: Iterator, count: int = 10) -> float:
    """The median ratio of `count` steps of each, taken in turn so that both meet the same machine."""
    ratios, deadline = [], time.monotonic() + SECONDS
    next(subject), next(reference)
    while len(ratios) < 3 or time.monotonic() < deadline:
        timings = [0.0, 0.0]
        for side, steps in [*enumerate((subject, reference))] * count:  # a trial checks its weights every tenth
            began = time.process_time()
            next(steps)
            timings[side] += time.process_time() - began
        ratios.append(timings[0] / timings[1])
    return statistics.median(ratios)


def share_of_step(steps: Iterator, spent: list[float], count: int = 8) -> float:
    """For costs below the noise between steps: the time that `timed` gathers, over the rest."""
    next(steps)
    spent.clear()
    began = time.process_time()
    for _ in itertools.islice(steps, count):
        pass
    return sum(spent) / (time.process_time() - began - sum(spent))


def timed(function: Callable, spent: list[float], sign: int = 1) -> Callable:
    def call(*args: object, **kwargs: object) -> object:
        began = time.process_time()
        try:
            return function(*args, **kwargs)
        finally:
            spent.append(sign * (time.process_time() - began))

    return call


def guard_cost(spec: Path) -> float:
    live, spent = plain.live_task(spec, precision="fp32"), []
    guard = amptune.Guard(live.model, spec.parent / "guard")
    guard.begin = timed(guard.begin, spent)
    return share_of_step(plain.losses(live, around=guard.step, check=timed(guard.check, spent)), spent)


def allowlist_cost(spec: Path, region: Region) -> float:
    """Entering and leaving the regions, with the forward casts of their inputs, over an emulated fp16 step."""
    live, spent = plain.live_task(spec, precision="fp16", fp32=(region,)), []
    stock = regions._Fp32Call.__call__
    regions._Fp32Call.__call__ = timed(
        lambda self, body, /, *args, **kwargs: stock(self, timed(body, spent, -1), *args, **kwargs), spent
    )
    try:
        return share_of_step(plain.losses(live), spent)
    finally:
        regions._Fp32Call.__call__ = stock
        regions.remove(live.model)


def seconds_by_operator(steps: Iterator, count: int) -> Counter[str]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for _ in itertools.islice(steps, count):
            pass
    return Counter({event.key: event.self_cpu_time_total / 1e6 for event in profile.key_averages()})


def top_of_profile(subject: Iterator, reference: Iterator, count: int) -> str:
    """The operators whose own time grows most, as shares of the reference's step. The profiler slows Python's dispatch."""
    theirs = seconds_by_operator(reference, count)
    added = seconds_by_operator(subject, count) - theirs
    return ", ".join(f"{name} {seconds / theirs.total():.0%}" for name, seconds in added.most_common(4))


def measure(spec: Path, subject: subjects.Subject) -> Iterator[tuple[str, str]]:
    def fp32() -> Iterator:
        return plain.losses(plain.live_task(spec, precision="fp32"))

    yield "guard", f"{guard_cost(spec):.2%}"
    if subject.cure:
        live = plain.live_task(spec, precision="fp32")
        training = Watch(live, Course(10**6))
        yield "health checks", f"{ratio((training.advance() for _ in itertools.count()), fp32()) - 1:+.1%}"
        yield "allowlist", f"{allowlist_cost(spec, subject.cure):.2%}"
    half = plain.losses(plain.live_task(spec, precision="fp16", fp32=(subject.cure,) if subject.cure else ()))
    full, count = fp32(), 2 if subject.slow else 10
    yield "emulated fp16 step over fp32", f"{ratio(half, full, count):.2f}"
    yield "what the emulation adds", top_of_profile(half, full, count)


if __name__ == "__main__":
    torch.set_num_threads(1)
    keep_freed_memory()
    subjects.report(measure)
