"""One Slurm task: runs a rank as a child, so that its death can be told from the job being taken away."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from amptune.formats.files import write_text
from amptune.worker.jobs import WORKER_ENV

LEASE = "lease"  # the coordinator keeps rewriting it, starting with the job's token
LEASE_SECONDS = 300.0  # well over the time that network file systems cache a file


def exit_file(folder: Path, rank: int) -> Path:
    return folder / f"exit-{rank}"


def run_rank(folder: Path, token: str, threads: int) -> None:
    """Gives up when the lease ends, so that a coordinator that was killed leaves no job behind for long."""
    signal.signal(signal.SIGUSR1, lambda *_: None)  # meant for the child, which writes its stack
    rank, local_rank = os.environ["SLURM_PROCID"], os.environ["SLURM_LOCALID"]
    lease, renewed = _lease(folder), time.monotonic()
    if not lease.startswith(token):
        return
    command = [sys.executable, "-B", "-m", "amptune.worker.execute", str(folder), rank, str(threads), local_rank]
    with subprocess.Popen(command, env={**os.environ, **WORKER_ENV}) as child:
        try:
            while child.poll() is None:
                time.sleep(0.2)
                if (now := _lease(folder)) != lease:
                    lease, renewed = now, time.monotonic()
                if not lease.startswith(token) or time.monotonic() - renewed > LEASE_SECONDS:
                    return
        finally:
            child.kill()
    write_text(exit_file(folder, int(rank)), str(child.returncode))


def _lease(folder: Path) -> str:
    try:
        return (folder / LEASE).read_text()
    except OSError:
        return ""
