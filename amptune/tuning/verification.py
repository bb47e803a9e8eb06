"""`amptune verify`: prove the emitted files in a fresh process."""

from pathlib import Path

from amptune.errors import AmptuneError
from amptune.launch.protocol import Launcher
from amptune.spec import load_spec
from amptune.study.folder import STABLE_FILE, StudyFolder
from amptune.study.records import Verification
from amptune.tuning.api import PathLike, inspect, scratch_folder, supervising
from amptune.worker.jobs import Job


def verify(study: PathLike, *, steps: int = 10, launcher: Launcher | None = None) -> Verification:
    """Train `steps` iterations from a study's emitted files, and compare what ran with its result."""
    folder = StudyFolder.existing(Path(study))
    result = folder.result()
    if result is None or result.config is None or STABLE_FILE not in result.files:
        raise AmptuneError(f"{study} has no stable config to verify: finish `amptune search` first")
    for name in result.files:
        if not (folder.path / name).is_file():
            raise AmptuneError(f"{folder.path / name} is missing: run the search again to write it")
    spec, document = load_spec(folder.path / STABLE_FILE)
    spec = spec.model_copy(update={"budget": spec.budget.model_copy(update={"steps": steps})})
    with scratch_folder(spec) as scratch, supervising(spec, 1, launcher) as supervisor:
        facts = inspect(spec, document, supervisor, scratch, scan=False)
        if result.config.gpus > facts.machine.max_ranks:
            raise AmptuneError(
                f"the config is for {result.config.gpus} GPUs, and {facts.machine.max_ranks} can run here"
            )
        ranks = 1 if spec.workload.kind == "torch" else result.config.gpus
        job = Job(
            kind="verify", spec=spec, facts=facts, winner=result.config, study=str(folder.path.absolute()), ranks=ranks
        )
        reply = supervisor.run(job, scratch / "verify")
    if reply.error is not None:
        raise AmptuneError(reply.error)
    passed = all(check.passed for check in reply.checks)
    return Verification(passed=passed, backend=facts.machine.backend, ranks=ranks, checks=reply.checks)
