"""The commands, as functions."""

import os
import re
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path

from amptune.errors import AmptuneError
from amptune.formats.files import write_text
from amptune.formats.yaml_text import Document
from amptune.launch.local import LocalLauncher
from amptune.launch.protocol import Launcher
from amptune.launch.slurm import SlurmLauncher
from amptune.launch.supervisor import Supervisor
from amptune.spec import Space, Spec, load_spec
from amptune.study import folder as study_folder
from amptune.study.folder import StudyFolder
from amptune.study.records import Facts, Result
from amptune.tuning import resume
from amptune.tuning.progress import Progress
from amptune.worker.jobs import Job

PathLike = str | os.PathLike[str]


def search(
    spec: PathLike,
    out: PathLike | None = None,
    *,
    jobs: int = 1,
    replay: Sequence[PathLike] = (),
    progress: Progress | None = None,
    launcher: Launcher | None = None,
) -> Result:
    """Search for a stable config, and write the study to `out` (default `studies/<name>/`).

    Run again, it resumes. `jobs` trials run side by side, and `replay` lists files from `Guard` that the
    allowlist must cover. A `launcher` that several searches share saves each its start-up.
    Bad input raises `AmptuneError`.
    """
    loaded, document = load_spec(Path(spec))
    if jobs < 1:
        raise AmptuneError("jobs must be at least 1")
    folder = StudyFolder(study_path(loaded.name, out).absolute())
    with resume.exclusively(folder.path), supervising(loaded, jobs, launcher) as supervisor:
        return _run(loaded, document, folder, supervisor, jobs, replay, progress or Progress(), judge_only=False)


def diagnose(
    spec: PathLike,
    out: PathLike | None = None,
    *,
    replay: PathLike | None = None,
    progress: Progress | None = None,
    launcher: Launcher | None = None,
) -> Result:
    """Judge the base config as it is, or the step that `Guard` saved in `replay`. `out` gets `result.json`."""
    loaded, document = load_spec(Path(spec))
    target = None if out is None else StudyFolder(Path(out).expanduser())
    if target is not None and (target.manifest_file.exists() or target.journal_file.exists()):
        raise AmptuneError(f"{out} is a study, whose result.json must stay: give another --out")
    with scratch_folder(loaded) as scratch, supervising(loaded, 1, launcher) as supervisor:
        alone = loaded.model_copy(update={"space": Space()})
        replays = [] if replay is None else [replay]
        result = _run(
            alone, document, StudyFolder(scratch), supervisor, 1, replays, progress or Progress(), judge_only=True
        )
    if target is not None:
        study_folder.save(target.result_file, result)
    return result


def study_path(name: str, out: PathLike | None) -> Path:
    if out is not None:
        return Path(out).expanduser()
    return Path("studies") / (re.sub(r"[^\w.+=@-]+", "-", name).strip(".-") or "study")


def inspect(spec: Spec, document: Document | None, supervisor: Supervisor, folder: Path, scan: bool) -> Facts:
    reply = supervisor.run(Job(kind="inspect", spec=spec, scan=scan), folder / "jobs" / "inspect")
    if reply.facts is None:
        raise (document.error(reply.key, str(reply.error)) if reply.key and document else AmptuneError(reply.error))
    return reply.facts.model_copy(update={"machine": supervisor.launcher.adapt(reply.facts.machine, reply.modules)})


@contextmanager
def supervising(spec: Spec, jobs: int = 1, launcher: Launcher | None = None) -> Iterator[Supervisor]:
    with (
        nullcontext(launcher)
        if launcher
        else closing(SlurmLauncher(spec.slurm) if spec.slurm else LocalLauncher(jobs)) as running
    ):
        yield Supervisor(running, spec.budget.minutes)


@contextmanager
def scratch_folder(spec: Spec) -> Iterator[Path]:
    """A cluster's nodes share the working folder, but not /tmp."""
    with tempfile.TemporaryDirectory(prefix=".amptune-", dir=Path.cwd() if spec.slurm else None) as folder:
        yield Path(folder)


def _run(
    spec: Spec,
    document: Document,
    folder: StudyFolder,
    supervisor: Supervisor,
    jobs: int,
    replay: Sequence[PathLike],
    progress: Progress,
    judge_only: bool,
) -> Result:
    began = time.monotonic()
    replays = {resume.digest(file): str(file) for file in (Path(p).expanduser().absolute() for p in replay)}
    earlier = resume.earlier_manifest(folder, spec)
    # Optuna takes a second to import, which the worker meanwhile spends on torch.
    from amptune.report.html import study_page
    from amptune.tuning.emit import emit
    from amptune.tuning.runner import Runner
    from amptune.tuning.search import Search
    from amptune.tuning.verdict import conclude, conclude_replay

    progress.say("inspecting the workload" + ", to resume" * bool(earlier))
    facts = inspect(spec, document, supervisor, folder.path, scan=earlier is None and not (judge_only and replays))
    facts = resume.record_study(folder, spec, facts, earlier)
    progress.say(
        f"running on {facts.machine.hardware}" + (", with CUDA autocast emulated" * (facts.machine.backend != "cuda"))
    )
    runner = Runner(spec, facts, folder, supervisor, progress, jobs, replays)
    if judge_only and replays:
        return conclude_replay(runner, runner.run(runner.plans.replay(facts.base)), time.monotonic() - began)
    stages = Search(runner, judge_only)
    stages.run()
    result = conclude(stages, time.monotonic() - began)
    if judge_only:
        return result
    previous = folder.result()
    if result.status == "stable":
        result = emit(runner, result)
    for stale in set(previous.files if previous else ()) - set(result.files):
        (folder.path / Path(stale).name).unlink(missing_ok=True)
    study_folder.save(folder.result_file, result)
    write_text(folder.path / "report.html", study_page(folder))
    return result
