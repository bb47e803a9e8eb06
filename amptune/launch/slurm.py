"""Each job as a Slurm job, through submitit. The study folder must be visible from the nodes."""

import math
import shlex
import shutil
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from amptune.errors import AmptuneError
from amptune.formats.files import write_text
from amptune.launch.protocol import Lost, Running
from amptune.spec import Slurm
from amptune.study.records import Machine
from amptune.worker import remote

QUEUE_SECONDS = 5.0  # between questions to the controller; files are watched in between
SETTLE_SECONDS = 10.0  # for a finished job's files to appear on a network file system
MAX_RANKS = 4096  # the cluster, not amptune, limits the count
_TAKEN_AWAY = (-signal.SIGTERM, -signal.SIGUSR2)  # cancelled or pre-empted; out of time


class SlurmLauncher:
    def __init__(self, options: Slurm) -> None:
        try:
            import submitit
        except ImportError:
            raise AmptuneError("a spec with `slurm:` needs submitit: install amptune with its slurm extra") from None
        if not all(map(shutil.which, ("sbatch", "squeue", "scancel"))):
            raise AmptuneError("the spec has `slurm:`, but sbatch, squeue or scancel is not on PATH")
        self._submitit, self.options = submitit, options

    def adapt(self, machine: Machine, modules: Sequence[str]) -> Machine:
        return machine.model_copy(update={"max_ranks": MAX_RANKS})

    def parameters(self, ranks: int) -> dict[str, Any]:
        """A task a rank, on as few equally filled nodes as will hold them."""
        options = self.options
        per_node = max(n for n in range(1, (options.gpus_per_node or ranks) + 1) if ranks % n == 0)
        wanted = {
            "job_name": "amptune",
            "nodes": ranks // per_node,
            "ntasks_per_node": per_node,
            "gpus_per_node": per_node if options.gpus_per_node else None,
            "cpus_per_task": options.cpus_per_task,
            "mem": options.mem_gb and f"{math.ceil(options.mem_gb * 1024)}M",
            "time": options.minutes,
            "partition": options.partition,
            "account": options.account,
            "signal_delay_s": 5,
            "additional_parameters": {"no-requeue": True, **options.sbatch},  # retries are ours to make
        }
        return {key: value for key, value in wanted.items() if value is not None}

    @contextmanager
    def launch(self, folder: Path, ranks: int) -> Iterator[Running]:
        job = _SlurmJob(folder, ranks)
        executor = self._submitit.SlurmExecutor(folder / "slurm", python=shlex.quote(sys.executable))
        executor.update_parameters(**self.parameters(ranks))
        try:
            try:
                job.id = executor.submit(remote.run_rank, folder, job.token, self.options.cpus_per_task).job_id
            except self._submitit.core.utils.FailedJobError as error:
                raise AmptuneError(f"Slurm refused the job; check the spec's `slurm:` section\n{error}") from None
            yield job
        finally:
            job.end()

    def close(self) -> None:
        pass


class _SlurmJob:
    def __init__(self, folder: Path, ranks: int) -> None:
        self.folder, self.ranks, self.token = folder, ranks, uuid.uuid4().hex
        self.id: str | None = None
        self._gone_since: float | None = None
        self._renew()

    def exits(self) -> list[int | None]:
        files = [remote.exit_file(self.folder, rank) for rank in range(self.ranks)]
        exits = [int(file.read_text()) if file.exists() else None for file in files]
        if any(status in _TAKEN_AWAY for status in exits):
            raise Lost
        if None in exits and time.monotonic() - self._renewed > QUEUE_SECONDS:
            self._renew()
            if self._state() == "":
                self._gone_since = self._gone_since or time.monotonic()
                if time.monotonic() - self._gone_since >= SETTLE_SECONDS:
                    raise Lost
        return exits

    def dump_stacks(self) -> None:
        if self._state() != "RUNNING":  # suspended, or its node has gone: that is no hang
            raise Lost
        subprocess.run(["scancel", "--signal=USR1", str(self.id)], capture_output=True, check=False)

    def end(self) -> None:
        (self.folder / remote.LEASE).unlink(missing_ok=True)
        files = [remote.exit_file(self.folder, rank) for rank in range(self.ranks)]
        if self.id is not None and not all(file.exists() for file in files):
            subprocess.run(["scancel", self.id], capture_output=True, check=False)
            deadline = time.monotonic() + 60
            while self._state() and time.monotonic() < deadline:  # a retry uses the same folder
                time.sleep(0.5)
        for file in files:
            file.unlink(missing_ok=True)

    def _renew(self) -> None:
        self._renewed = time.monotonic()
        write_text(self.folder / remote.LEASE, f"{self.token} {time.time()}")

    def _state(self) -> str | None:
        """Empty once the job has left the queue, None if the controller did not answer.

        submitit asks `sacct`, which fails on a cluster without accounting.
        """
        asked = subprocess.run(["squeue", "-h", "-j", str(self.id), "-o", "%T"], capture_output=True, text=True)
        if asked.returncode:
            return "" if "invalid job id" in asked.stderr.lower() else None
        return asked.stdout.strip()
