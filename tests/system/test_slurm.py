import json
import signal
import subprocess
import sys

import pytest

import amptune
from amptune.launch.slurm import SlurmLauncher
from amptune.spec import Slurm
from tests.corpus.cases import write_spec
from tests.killing import interruptible
from tests.system import cluster


@pytest.fixture(scope="module")
def env():
    with cluster.running() as environment:
        yield environment


def start(folder, env, **slurm):
    options = {"gpus_per_node": 0, "cpus_per_task": 1, **slurm}
    spec = write_spec(folder, "tuning:plain", base={"gpus": 2}, budget={"steps": 3, "scan_seconds": 0.2}, slurm=options)
    command = [sys.executable, "-m", "amptune", "search", spec, "--out", folder / "a study", "--json"]
    return subprocess.Popen(
        command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, preexec_fn=interruptible
    )


def test_a_two_rank_search_survives_a_cancelled_job(tmp_path, env):
    with start(tmp_path, env) as search:

        def two_rank_job():
            running = cluster.ask(env, "squeue", "-h", "-t", "R", "-o", "%i %C").split()
            return running[1:] == ["2"] and running[0]

        cancelled = cluster.wait_for(two_rank_job, 300)
        cluster.ask(env, "scancel", cancelled)
        output, errors = search.communicate()
    assert search.returncode == 0, errors
    assert "CANCELLED" in cluster.ask(env, "scontrol", "show", "job", cancelled)
    assert json.loads(output)["tested"]["ranks"] == 2
    assert set(amptune.trials(tmp_path / "a study").outcome) == {"stable"}


def test_interrupting_cancels_the_job_and_a_refusal_is_status_2(tmp_path, env):
    with start(tmp_path, env, sbatch={"begin": "now+3600"}) as search:
        cluster.wait_for(lambda: cluster.ask(env, "squeue", "-h"))
        cluster.wait_for(lambda: list(tmp_path.rglob("*_submitted.pkl")))
        search.send_signal(signal.SIGINT)
        assert search.wait() == 130
    assert cluster.ask(env, "squeue", "-h") == ""
    with start(tmp_path, env, partition="nowhere") as search:
        assert "Slurm refused the job" in search.communicate()[1]
    assert search.returncode == 2


@pytest.mark.parametrize(("ranks", "nodes", "per_node"), [(1, 1, 1), (8, 1, 8), (16, 2, 8), (12, 2, 6)])
def test_a_trial_asks_for_its_own_gpus_and_nodes(ranks, nodes, per_node):
    asked = SlurmLauncher(Slurm()).parameters(ranks)
    assert (asked["nodes"], asked["ntasks_per_node"], asked["gpus_per_node"]) == (nodes, per_node, per_node)
