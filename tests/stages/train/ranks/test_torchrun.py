"""The real torchrun, from workers in processes of their own."""

import json
import os
import pickle
import signal
import subprocess
import sys
from contextlib import ExitStack

import psutil
import pytest

from tests.paths import ROOT
from tests.product import gated_recipe, xtrain
from tests.stages.train.ranks.runs import ADAM, BUILD, FSDP, assert_alike, build, job_for
from tests.stages.train.rig import Trained
from tests.waiting import has_ended, wait_for
from xtrain_dagster.base.ports import free_port
from xtrain_dagster.store.entry import Output

pytestmark = pytest.mark.ranks

WORKER = """
import pickle, sys
from tests.bench import Transcript
from xtrain_dagster.base.errors import XtrainError
from xtrain_dagster.stages.train.ranks.torchrun import run_ranks
said = Transcript()
try:
    ending = run_ranks(sys.argv[1], pickle.load(open("job", "rb")), said).model_dump_json()
except XtrainError as error:
    ending = f"{error.transient}: {error}"
print(*said.lines, ending, sep="\\n")
"""


@pytest.fixture
def start(tmp_path):
    with ExitStack() as stack:

        def start(job, function, nodes=1):
            (tmp_path / "job").write_bytes(pickle.dumps(job))
            meeting = {"XTRAIN_MASTER_ADDR": "127.0.0.1", "XTRAIN_MASTER_PORT": str(free_port())}
            workers = []
            for node in range(nodes):
                variables = meeting | {"XTRAIN_NODE_RANK": str(node), "PYTHONPATH": str(ROOT)}
                worker = subprocess.Popen(
                    [sys.executable, "-c", WORKER, function],
                    env=os.environ | variables,
                    stdout=subprocess.PIPE,
                    text=True,
                )
                workers.append(stack.enter_context(worker))
                stack.callback(worker.kill)
            return workers

        yield start


def lines_of(worker):
    """They end only once every process under the worker has."""
    return worker.communicate(timeout=600)[0].splitlines()


def test_two_agents_as_two_nodes_lose_a_rank_resume_and_finish(bench, start):
    changes = ADAM | {"train.schedule.epochs": 2, "train.save_steps": 1}
    alone = build(job_for(bench, changes), bench.transcript)
    job = job_for(bench, changes | FSDP | {"hardware.nodes": 2}, key="k")
    for lines in map(lines_of, start(job, "tests.stages.train.ranks.runs:losing_a_rank", nodes=2)):
        assert lines[-1].startswith("True: A rank was killed or lost")
    first, second = map(lines_of, start(job, BUILD, nodes=2))
    assert any(line.startswith("Resuming after step") for line in first)
    assert json.loads(second[-1])["metrics"] == {}, "only the first node reports"
    resumed = Trained(job.out, Output.model_validate_json(first[-1]))
    assert resumed.metrics["devices"] == 2
    assert_alike(resumed, alone, tolerance=1e-3)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["TERM", "KILL"])
def test_no_rank_outlives_its_worker_or_listens_beyond_loopback(bench, start, number):
    job = job_for(bench, FSDP | {"train.schedule.epochs": 100}, count=2)
    (worker,) = start(job, "tests.stages.train.ranks.runs:lingering")
    wait_for(lambda: len([*bench.folder.glob("stepped-*")]) == 2, 600)
    family = psutil.Process(worker.pid).children(recursive=True)
    sockets = [each for process in family for each in process.net_connections()]
    assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}
    worker.send_signal(number)
    lines = lines_of(worker)
    wait_for(lambda: all(has_ended(process.pid) for process in family), 60)
    if number == signal.SIGTERM:
        assert "and saved. Run again to continue" in lines[-1]
        assert len([*job.invocation.store.state_folder(job.key).glob("step-*-of-2.pt")]) >= 2


def test_a_recipe_on_two_processes_reaches_a_release_that_one_process_then_reuses(bench):
    two = {"hardware.cpu_processes": 2, "train.batch.per_device": 4, "train.schedule.epochs": 8}
    done = xtrain("run", gated_recipe(bench, FSDP | two), "--json")
    assert done.returncode == 0, done.stderr
    stages = json.loads(done.stdout)["stages"]
    assert stages["checkpoint"]["metrics"]["parallelism"] == "fsdp"
    assert stages["eval_report"]["metrics"]["tasks"]["topics"]["delta"] > 20
    assert stages["published_listing"]["metrics"]["release"] == 1
    again = xtrain("run", gated_recipe(bench, {"train.schedule.epochs": 8}), "--json")
    assert json.loads(again.stdout)["stages"]["checkpoint"]["status"] == "reused"
