"""Dagster's UI, daemon and code server, kept in step with the recipes folder."""

import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import dagster as dg
import yaml
from filelock import FileLock

from xtrain_dagster.base.errors import StageError, UsageError
from xtrain_dagster.base.files import write_atomically
from xtrain_dagster.base.home import Home
from xtrain_dagster.base.ports import http_address, require_free_port
from xtrain_dagster.guard.rules import Guard
from xtrain_dagster.launching.dequeuer import as_the_daemon
from xtrain_dagster.launching.instance import open_instance, workspace_file
from xtrain_dagster.launching.servers import (
    ask_to_stop,
    interrupt_on_signals,
    kept,
    until_interrupted,
)
from xtrain_dagster.launching.webserver import LOCATION, webserver
from xtrain_dagster.recipe.catalog import recipe_paths
from xtrain_dagster.runtime.k8s.settings import on_cluster

POLL_SECONDS = 1


@contextmanager
def only_one_up(home: Home) -> Iterator[None]:
    """A second daemon would tick every schedule twice."""
    if on_cluster():
        raise UsageError(
            "This cluster already runs the UI and the daemon. Forward the port of "
            "service/xtrain-webserver."
        )
    open_instance(home).dispose()
    try:
        held = FileLock(home.locks / "up.lock").acquire(blocking=False)
    except TimeoutError:
        address = home.ui_address
        where = f", at {address.read_text('utf-8')}" if address.exists() else ""
        raise UsageError(
            f"xtrain up is already running on {home.root}{where}. Use that one, stop it, or set "
            "XTRAIN_HOME to another folder."
        ) from None
    with held:
        yield


@dataclass(frozen=True)
class Ui:
    home: Home
    host: str
    port: int
    guard: Guard
    say: Callable[[str], None]

    def run(self, recipes: Path, check: Callable[[], None] = lambda: None) -> None:
        """Until interrupted, or until `check` raises. Call it within `only_one_up`."""
        home = self.home
        require_free_port(self.host, self.port)
        name = socket.gethostname() if self.host in ("", "0.0.0.0", "::") else self.host
        write_atomically(home.ui_address, http_address(name, self.port))
        loaded = _stamps(recipes)
        with ExitStack() as stack, until_interrupted(self.say):
            stack.enter_context(as_the_daemon(home))
            instance = stack.enter_context(open_instance(home))
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="xtrain-")))
            workspace, address = folder / "workspace.yaml", folder / "code"
            location = {"grpc_server": {"socket": str(address), "location_name": LOCATION}}
            write_atomically(workspace, yaml.safe_dump({"load_from": [location]}))
            code_stack = stack.enter_context(ExitStack())
            code = code_stack.enter_context(_code_server(instance, home, recipes, address))
            command = ["dagster-daemon", "run", "--log-level", "warning", "-w", str(workspace)]
            daemon = stack.enter_context(kept(command, home, recipes))
            stack.callback(lambda: ask_to_stop(code))  # Runs save while the daemon winds down.
            ui = stack.enter_context(
                webserver(instance, workspace, self.host, self.port, self.guard)
            )
            self._announce()
            while daemon.poll() is None:
                time.sleep(POLL_SECONDS)
                check()
                ui.check()
                if code.poll() is not None:
                    self.say("Dagster's code server has stopped. Starting it again.")
                    code_stack.close()
                    code = code_stack.enter_context(_code_server(instance, home, recipes, address))
                if (stamps := _stamps(recipes)) != loaded:
                    ui.reload()
                    loaded = stamps
                    self.say(f"Reloaded the recipes in {recipes}.")
            raise _stopped(daemon)

    def run_alone(self) -> None:
        """On a cluster, where the daemon and the code server have pods of their own."""
        if not on_cluster():
            raise UsageError("--ui-only is for the pod that the manifests of xtrain k8s start.")
        require_free_port(self.host, self.port)
        interrupt_on_signals()
        with (
            until_interrupted(self.say),
            open_instance(self.home) as instance,
            webserver(instance, workspace_file(), self.host, self.port, self.guard) as ui,
        ):
            self._announce()
            while True:
                time.sleep(POLL_SECONDS)
                ui.check()

    def _announce(self) -> None:
        sign_in = f" Sign in with {self.guard.variable}." if self.guard.secret else ""
        address = http_address(self.host, self.port)
        self.say(f"The UI is at {address}.{sign_in} Press Ctrl-C to stop.")


@contextmanager
def _code_server(
    instance: dg.DagsterInstance, home: Home, recipes: Path, address: Path
) -> Iterator[subprocess.Popen[bytes]]:
    """On a Unix socket, which no web page can reach. Runs are its children."""
    command = [sys.executable, "-P", "-m", "dagster", "code-server", "start"]
    command += ["--socket", str(address), "--log-level", "warning"]
    command += ["--module-name", "xtrain_dagster.definitions", "--location-name", LOCATION]
    command += ["--startup-timeout", str(instance.code_server_process_startup_timeout)]
    address.unlink(missing_ok=True)
    with kept(command, home, recipes) as server:
        while not address.exists():
            if server.poll() is not None:
                raise _stopped(server)
            time.sleep(0.1)
        yield server


def _stopped(server: subprocess.Popen[bytes]) -> StageError:
    return StageError(f"Dagster stopped with status {server.returncode}. Its output is above.")


def _stamps(recipes: Path) -> dict[Path, tuple[int, int]]:
    stamps = {}
    for path in recipe_paths(recipes):
        with suppress(OSError):  # An editor may be replacing it.
            stamps[path] = (path.stat().st_ctime_ns, path.stat().st_size)
    return stamps
