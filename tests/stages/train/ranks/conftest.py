import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from tests.paths import ROOT
from tests.stages.train.ranks.runs import BUILD
from tests.stages.train.rig import stored
from xtrain_dagster.stages.train.ranks.agent import loopback_store
from xtrain_dagster.stages.train.ranks.torchrun import RankReader


@pytest.fixture(scope="session")
def on_ranks(tiny_model):
    """Runs a checkpoint job on as many forked ranks as its device counts."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    variables = {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback}
    variables |= {"HF_DEACTIVATE_ASYNC_LOAD": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    command = [sys.executable, "-m", "tests.stages.train.ranks.nursery", str(tiny_model)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | variables, **pipes) as nursery:

        def run(job, transcript, build=BUILD):
            folder, store = Path(f"{job.out}.ranks"), loopback_store(0)
            folder.mkdir()
            (folder / "job").write_bytes(pickle.dumps((build, job)))
            request = [str(folder / "job"), job.invocation.device.count, store.port]
            print(json.dumps(request), file=nursery.stdin, flush=True)
            assert nursery.stdout.readline() == "ended\n"
            messages = RankReader(folder, transcript)
            messages.read()
            if messages.output is None:
                raise messages.failure(stopped=False)
            return stored(job, messages.output)

        yield run
        nursery.kill()
