import subprocess
import sys
from pathlib import Path

import psutil

from tests.waiting import has_ended, wait_for

RANK = "import os, time; open('rank', 'w').write(str(os.getpid())); time.sleep(600)"
LAUNCHER = f"""
import subprocess, sys
subprocess.run([sys.executable, "-c", {RANK!r}], start_new_session=True)
"""
WORKER = f"""
import os, pathlib, sys
from xtrain_dagster.stages.train.backends.process import run_program
command = [sys.executable, "-c", {LAUNCHER!r}]
run_program(command, pathlib.Path(), dict(os.environ), print, ["touch", "clean"])
"""


def test_a_rank_in_its_own_session_ends_with_a_killed_worker():
    with subprocess.Popen([sys.executable, "-c", WORKER]) as worker:
        rank = int(wait_for(lambda: Path("rank").exists() and Path("rank").read_text()))
        wait_for(lambda: len(psutil.Process(worker.pid).children()) == 2)
        worker.kill()
    wait_for(lambda: has_ended(rank) and Path("clean").exists())
