"""Stage 5: the files that the user takes away."""

from amptune.errors import AmptuneError
from amptune.formats import allowlist
from amptune.formats.allowlist import ALLOWLIST_FILE, Region
from amptune.formats.files import comment, write_text
from amptune.spec import Space, render_spec
from amptune.spec.model import Base
from amptune.study.folder import STABLE_FILE
from amptune.study.records import Finding, Result
from amptune.tuning.lab import Lab
from amptune.worker.jobs import Job



def emit(lab: Lab, result: Result) -> Result:
    """Write the winner's files, and return the result with their names."""
    assert result.config is not None
    folder, config = lab.folder.path, result.config
    evidence = {region: _evidence(region, result.findings) for region in config.fp32}
    write_text(folder / ALLOWLIST_FILE, allowlist.render(config.precision, config.fp32, evidence))
    spec = lab.spec.model_copy(update={"base": Base(**dict(config)), "space": Space()})
    header = comment("\n".join(["The winning settings. This is a spec: `amptune diagnose` passes it.", *result.changes]))
    write_text(folder / STABLE_FILE, header + render_spec(spec, folder))
    job = Job(kind="emit", spec=lab.spec, facts=lab.facts, winner=config, study=str(folder))
    reply = lab.supervisor.run(job, folder / "jobs" / "emit")
    if reply.error is not None:
        raise AmptuneError(reply.error)
    return result.model_copy(update={"files": (*reply.files, ALLOWLIST_FILE, STABLE_FILE), "command": reply.command})


def _evidence(region: Region, findings: tuple[Finding, ...]) -> str:
    lines = [f"{f.kind} at {f.place}: {f.message}" for f in findings if f.cured_by == region]
    return "\n".join(lines) or "given in base.fp32, or needed beside another entry"
