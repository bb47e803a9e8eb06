"""Wall time to a confirmed allowlist, against plain Optuna: `python -m benchmarks.against_optuna SUBJECT...`

The rival is TPE over one fp32 switch for each top-level or second-level module, with a new process a
trial. It judges a trial by amptune's own check and maximises the half share. It stops after 40 trials
or at twenty times amptune's time, and confirms its best as amptune does.
"""

import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import optuna
from torch import nn

import amptune
from amptune.formats.allowlist import Region
from amptune.jobs.job import Job
from amptune.jobs.supervisor import Supervisor
from amptune.spec import load_spec
from amptune.study.folder import StudyFolder
from amptune.study.plan import Plan
from amptune.study.records import TrialRecord
from amptune.tuning.plans import Plans
from benchmarks import plain, subjects
from benchmarks.cold import ColdLauncher

TRIALS, TARGET = 40, 20


def switches(model: nn.Module) -> dict[str, list[Region]]:
    """A container is never called, so its switch is on what it holds."""

    def callable_parts(path: str, module: nn.Module) -> list[Region]:
        if type(module).forward is not nn.Module.forward:
            return [Region("module", path)]
        return [region for name, child in module.named_children() for region in callable_parts(f"{path}.{name}", child)]

    return {path: callable_parts(path, m) for path, m in model.named_modules() if path and path.count(".") < 2}


def measure(spec_file: Path, subject: subjects.Subject) -> Iterator[tuple[str, str]]:
    folder = StudyFolder(spec_file.parent / "study")
    began = time.monotonic()
    result = amptune.search(spec_file, folder.path)
    ours = time.monotonic() - began
    yield "amptune", f"{result.status} in {ours:.0f} s, half share {result.half_share:.3f}"
    stages = Counter[str]()
    for record in folder.trials():
        stages[record.stage] += record.seconds
    yield "where its time goes", ", ".join(f"{stage} {seconds / ours:.0%}" for stage, seconds in stages.most_common())

    spec, facts = load_spec(spec_file)[0], folder.manifest().facts
    choices, supervisor = switches(plain.live_task(spec_file).model), Supervisor(ColdLauncher())
    passed: list[tuple[float, TrialRecord]] = []

    def check(**fields: object) -> TrialRecord:
        plan = Plan(**{"steps": spec.budget.steps, "seed": spec.seed, "cure": False, **fields})
        return supervisor.run(Job(kind="trial", spec=spec, facts=facts, plan=plan), spec_file.parent / "trial").record

    def objective(trial: optuna.Trial) -> float:
        on = [region for path in choices if trial.suggest_categorical(path, (False, True)) for region in choices[path]]
        settings = facts.base.but(fp32=tuple(dict.fromkeys(on)))
        record = check(stage="allowlist", settings=settings, probe=True, sweep_seconds=spec.budget.scan_seconds)
        if record.stable:
            passed.append((time.monotonic() - began, record))
        return record.half_share if record.stable else -1.0

    def confirmed(record: TrialRecord) -> bool:
        plans = Plans(spec, spec.budget.steps)
        wanted = plans.longer(record.settings), plans.confirm(record.settings, seed=spec.seed + 2)
        return all(check(**{**dict(plan), "cure": False}).stable for plan in wanted)

    began = time.monotonic()
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0))
    study.optimize(objective, TRIALS, timeout=TARGET * ours)
    best = next(filter(confirmed, sorted((r for _, r in passed), key=lambda r: -r.half_share)), None)
    theirs = time.monotonic() - began
    outcome = f"half share {best.half_share:.3f}" if best else "nothing stable"
    yield (
        "plain Optuna",
        f"{len(study.trials)} trials of {len(choices)} switches in {theirs:.0f} s ({theirs / ours:.1f} times), {outcome}",
    )
    if passed:
        yield "its first passing trial, unconfirmed", f"{passed[0][0]:.0f} s, half share {passed[0][1].half_share:.3f}"


if __name__ == "__main__":
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    subjects.report(measure)
