"""Dagster's daemon and code server, as `xtrain up` and `xtrain api` start them."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

import dagster as dg
import yaml
from filelock import FileLock

from xtrain_dagster.base.errors import StageError
from xtrain_dagster.base.home import Home
from xtrain_dagster.base.locks import is_held
from xtrain_dagster.base.processes import WatchedProcess, python_module
from xtrain_dagster.launching.servers import server_process
from xtrain_dagster.resources.dagster_private import LOCATION, without_scheduler
from xtrain_dagster.resources.run_history import reap_killed_runs

FULL_LOCK = "full-daemon.lock"
"""Held by `xtrain up`."""
QUEUE_LOCK = "queue-daemon.lock"
"""Held by `xtrain api` while its own daemon is up."""
CHECK_SECONDS = 2
HANDOVER_SECONDS = 40
SILENT_SECONDS = 75
"""A daemon sends a heartbeat twice a minute."""


class CodeServer(ExitStack):
    """On a Unix socket, which no web page can reach. Runs are its children, and end with it."""

    def __init__(self, instance: dg.DagsterInstance, home: Home, name: str) -> None:
        """`name` is the attribute of definitions.py to serve."""
        super().__init__()
        self._home = home
        folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="xtrain-")))
        self.workspace, self._socket = folder / "workspace.yaml", folder / "code"
        location = {"grpc_server": {"socket": str(self._socket), "location_name": LOCATION}}
        self.workspace.write_text(yaml.safe_dump({"load_from": [location]}), encoding="utf-8")
        self._command = python_module(
            "dagster", "code-server", "start", "--location-name", LOCATION
        )
        self._command += ["--socket", str(self._socket), "--log-level", "warning"]
        self._command += ["--module-name", "xtrain_dagster.definitions", "--attribute", name]
        self._command += ["--startup-timeout", str(instance.code_server_process_startup_timeout)]
        self._running = self.enter_context(ExitStack())
        self.process: WatchedProcess | None = None

    def is_up(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def start(self) -> None:
        """End what is left of the last one, and wait until the new one listens."""
        self._running.close()
        self._socket.unlink(missing_ok=True)
        self.process = self._running.enter_context(server_process(self._command, self._home))
        while not self._socket.exists():
            if not self.is_up():
                raise stopped(self.process)
            time.sleep(0.1)

    def ask_to_stop(self) -> None:
        if self.process:
            self.process.begin_stop()

    def daemon(self, *arguments: str) -> AbstractContextManager[WatchedProcess]:
        """Run Dagster's daemon on this server's definitions."""
        command = ["dagster-daemon", "run", "--log-level", "warning", "-w", str(self.workspace)]
        return server_process([*command, *arguments], self._home)


class QueueDaemon(ExitStack):
    """Keeps a daemon up while there is no other. It sees no schedule or sensor, so none ticks."""

    def __init__(self, instance: dg.DagsterInstance, home: Home) -> None:
        super().__init__()
        self._instance, self._home = instance, home
        self._code = self.enter_context(CodeServer(instance, home, "without_automation"))
        self._running = self.enter_context(ExitStack())
        self.callback(self._code.ask_to_stop)  # Runs save while the daemon winds down.
        self._process: WatchedProcess | None = None
        self._daemons_seen: set[str | None] = set()
        self._check_at = 0.0

    def check(self) -> None:
        """Start or stop the daemon as needed. Its runs go on when another daemon takes over."""
        if time.monotonic() < self._check_at:
            return
        self._check_at = time.monotonic() + CHECK_SECONDS
        live = live_daemons(self._instance)
        is_replaced = is_held(FileLock(self._home.locks / FULL_LOCK))
        if self._process:
            self._daemons_seen |= live
            has_died = self._process.poll() is not None or not self._code.is_up()
            if is_replaced or has_died or len(self._daemons_seen) > 1:
                self._running.close()
            else:
                reap_killed_runs(self._instance, self._home)
        elif not is_replaced and not live:
            self._start()

    def _start(self) -> None:
        reap_killed_runs(self._instance, self._home)
        if not self._code.is_up():
            self._code.start()
        with ExitStack() as stack:
            stack.enter_context(FileLock(self._home.locks / QUEUE_LOCK))
            stack.callback(self._forget_daemon)
            self._process = stack.enter_context(
                self._code.daemon(*without_scheduler(self._instance))
            )
            self._running.push(stack.pop_all())

    def _forget_daemon(self) -> None:
        was_alone = len(self._daemons_seen) <= 1
        self._process, self._daemons_seen = None, set()
        if was_alone:  # The next daemon need not wait for these heartbeats to grow old.
            self._instance.wipe_daemon_heartbeats()


@contextmanager
def replacing_queue_daemon(instance: dg.DagsterInstance, home: Home) -> Iterator[None]:
    """Have `xtrain api` stop its daemon, and let it start one again at once afterwards."""
    with FileLock(home.locks / FULL_LOCK):
        with suppress(TimeoutError), FileLock(home.locks / QUEUE_LOCK, timeout=HANDOVER_SECONDS):
            pass  # That daemon has stopped.
        try:
            yield
        finally:
            instance.wipe_daemon_heartbeats()


def daemon_is_up(instance: dg.DagsterInstance, home: Home) -> bool:
    """Whether schedules and sensors tick. The daemon of `xtrain api` does not count."""
    return bool(live_daemons(instance)) and not is_held(FileLock(home.locks / QUEUE_LOCK))


def stopped(server: WatchedProcess) -> StageError:
    return StageError(f"Dagster stopped with status {server.returncode}. Its output is above.")


def live_daemons(instance: dg.DagsterInstance) -> set[str | None]:
    beats = instance.get_daemon_heartbeats().values()
    return {beat.daemon_id for beat in beats if time.time() - beat.timestamp < SILENT_SECONDS}
