"""The files that the user takes away."""

from pathlib import Path

from amptune.errors import AmptuneError
from amptune.formats import allowlist
from amptune.formats.allowlist import ALLOWLIST_FILE, Region
from amptune.formats.files import comment, write_text
from amptune.launch.supervisor import Supervisor
from amptune.spec import Settings, Space, Spec, render_spec
from amptune.spec.model import Base
from amptune.study.folder import STABLE_FILE
from amptune.study.records import Facts, Finding, Result
from amptune.tuning.runner import Runner
from amptune.worker.jobs import Job, Reply


def emit(runner: Runner, result: Result) -> Result:
    """Write the winner's files, and return the result with their names."""
    assert result.config is not None
    reply = write_files(runner.spec, runner.facts, result.config, runner.folder.path, runner.supervisor, result)
    return result.model_copy(update={"files": (*reply.files, ALLOWLIST_FILE, STABLE_FILE), "command": reply.command})


def write_files(
    spec: Spec, facts: Facts, winner: Settings, folder: Path, supervisor: Supervisor, reasons: Result | None = None
) -> Reply:
    evidence = {region: _evidence(region, reasons.findings) for region in winner.fp32} if reasons else {}
    write_text(folder / ALLOWLIST_FILE, allowlist.render(winner.precision, winner.fp32, evidence))
    stable = spec.model_copy(update={"base": Base(**dict(winner)), "space": Space()})
    header = [
        "The winning settings. This is a spec: `amptune diagnose` passes it.",
        *(reasons.changes if reasons else ()),
    ]
    write_text(folder / STABLE_FILE, comment("\n".join(header)) + render_spec(stable, folder))
    job = Job(kind="emit", spec=spec, facts=facts, winner=winner, study=str(folder))
    reply = supervisor.run(job, folder / "jobs" / "emit")
    if reply.error is not None:
        raise AmptuneError(reply.error)
    return reply


def _evidence(region: Region, findings: tuple[Finding, ...]) -> str:
    lines = [f"{f.kind} at {f.place}: {f.message}" for f in findings if f.cured_by == region]
    return "\n".join(lines) or "given in base.fp32, or needed beside another entry"
