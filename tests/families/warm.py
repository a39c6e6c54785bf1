"""`xtrain serve` and its decoder, forked from a process that has their imports.

Started afresh they import torch twice, which takes ten times as long as all else that they do with
a tiny model. Only how a process starts differs: each runs its own command, in its own environment.
"""

import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
from contextlib import contextmanager
from multiprocessing import forkserver
from pathlib import Path

import openai

from tests.waiting import wait_for
from xtrain_dagster.base.ports import free_port
from xtrain_dagster.base.processes import setting_variables, signal_group
from xtrain_dagster.inference import process
from xtrain_dagster.inference.programs import environment_of

IMPORTS = [
    __name__,
    "transformers.modeling_layers",
    "transformers.modeling_utils",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.processing_auto",
    "transformers.models.llama.modeling_llama",
    "xtrain_dagster.apps.serving.decoder.server",
    "xtrain_dagster.apps.serving.service",
    "xtrain_dagster.cli.main",
]
FORK = multiprocessing.get_context("fork")


def warm_up():
    """Begins the imports, and does not wait for them."""
    forkserver.set_forkserver_preload(IMPORTS)
    variables = environment_of(Path(sys.executable))  # Some are read on import.
    with setting_variables(variables | {"PYTHONPATH": os.pathsep.join(sys.path)}):
        forkserver.ensure_running()


@contextmanager
def serving(recipe, log):
    """A client of the recipe's live release, once xtrain has found that it is ready."""
    port = free_port()
    log.touch()
    front = multiprocessing.get_context("forkserver").Process(
        target=_xtrain, args=(["serve", recipe, "--port", str(port)], dict(os.environ), log)
    )
    front.start()
    try:
        wait_for(lambda: "Serving" in log.read_text() or not front.is_alive(), 300)
        assert front.is_alive(), log.read_text()
        address = f"http://127.0.0.1:{port}/v1"
        with openai.OpenAI(base_url=address, api_key="-", max_retries=0) as client:
            yield client
    finally:
        front.terminate()
        front.join()


def _xtrain(arguments, environment, log):
    from xtrain_dagster.cli.main import main

    with log.open("ab") as output:
        _adopt(environment, output)
    process.WatchedProcess = Forked
    sys.exit(main(arguments))


class Forked:
    """A WatchedProcess of `python -m`."""

    def __init__(self, command, environment, stdout, stderr):
        arguments = command[command.index("-m") + 1 :]
        self._child = FORK.Process(target=_run_module, args=(arguments, environment, stdout))
        self._child.start()
        self.terminate = self._child.terminate

    @property
    def returncode(self):
        return self._child.exitcode

    def poll(self):
        return self.returncode

    def wait(self, seconds):
        self._child.join(seconds)
        if self.returncode is None:
            raise subprocess.TimeoutExpired("the server", seconds)

    def stop(self):
        signal_group(self._child.pid, signal.SIGKILL)
        self._child.join()


def _run_module(arguments, environment, output):
    os.setsid()
    signal.set_wakeup_fd(-1)  # It leads to the front's event loop.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    _adopt(environment, output)
    sys.argv = arguments
    runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)


def _adopt(environment, output):
    os.environ.clear()
    os.environ.update(environment)
    os.dup2(output.fileno(), 1)
    os.dup2(output.fileno(), 2)
