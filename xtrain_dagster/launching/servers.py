"""Starting the servers that stay up beside a command, and ending them with it."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import uvicorn
from starlette.types import ASGIApp

from xtrain_dagster.base.errors import StageError
from xtrain_dagster.base.home import Home, recipes_folder
from xtrain_dagster.base.processes import WatchedProcess
from xtrain_dagster.guard.variables import without_port_secrets
from xtrain_dagster.launching.instance import dagster_home

STOP_SECONDS = 30


@contextmanager
def server_process(command: list[str], home: Home) -> Iterator[WatchedProcess]:
    """Run a command on the Dagster instance. Nothing that it starts outlives this process.

    Its whole group is interrupted, because Dagster's servers wait for their runs when told to stop,
    and nothing tells the runs.
    """
    environment = {
        **without_port_secrets(os.environ),
        "DAGSTER_HOME": str(dagster_home(home)),
        "DAGSTER_DISABLE_TELEMETRY": "1",
        "XTRAIN_HOME": str(home.root),
        "XTRAIN_RECIPES": str(recipes_folder()),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")]),
    }
    interrupt_on_signals()
    server = WatchedProcess(command, environment, grace_seconds=STOP_SECONDS)
    try:
        yield server
    finally:
        with suppress(KeyboardInterrupt):  # A second Ctrl-C does not wait. The watcher goes on.
            server.stop()


@contextmanager
def listening(app: ASGIApp, host: str, port: int, name: str) -> Iterator[Callable[[], None]]:
    """Serve an application from a thread. Gives a function that raises once that has died."""
    config = uvicorn.Config(app, host, port, log_level="warning", timeout_graceful_shutdown=2)
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, daemon=True)

    def check() -> None:
        if not thread.is_alive():
            raise StageError(f"{name} has stopped. Its output is above.")

    thread.start()
    try:
        while not server.started:
            check()
            time.sleep(0.05)
        yield check
    finally:
        server.should_exit = True
        thread.join(5)


def interrupt_on_signals() -> None:
    """For the rest of the process. A shell starts background jobs with SIGINT ignored."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.default_int_handler)


@contextmanager
def until_interrupted(say: Callable[[str], None]) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        say("Stopping.")
