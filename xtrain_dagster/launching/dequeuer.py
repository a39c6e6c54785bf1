"""Dagster's queue and run monitor, for when no daemon is up. No schedule or sensor ticks here."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import dagster as dg
from dagster._core.errors import DagsterUserCodeUnreachableError
from dagster._core.remote_representation.code_location import GrpcServerCodeLocation
from dagster._core.workspace.context import WorkspaceProcessContext
from dagster._core.workspace.load_target import WorkspaceFileTarget
from dagster._daemon.monitoring import execute_run_monitoring_iteration
from dagster._daemon.run_coordinator.queued_run_coordinator_daemon import (
    QueuedRunCoordinatorDaemon,
)
from filelock import FileLock

from xtrain_dagster.base.home import Home
from xtrain_dagster.launching.instance import open_instance, workspace_file
from xtrain_dagster.resources.run_history import reap_killed_runs

DEQUEUE_SECONDS = 2
MONITOR_SECONDS = 20
SILENT_DAEMON_SECONDS = 75
"""A daemon beats twice a minute."""


@contextmanager
def as_the_daemon(home: Home) -> Iterator[None]:
    """Keep `xtrain api` from launching runs too, and let it take over at once afterwards."""
    with ExitStack() as stack:
        with suppress(TimeoutError):
            stack.enter_context(_queue_lock(home).acquire(timeout=10))
            stack.callback(_forget_heartbeats, home)
        yield


class Dequeuer(ExitStack):
    def __init__(self, instance: dg.DagsterInstance, home: Home) -> None:
        super().__init__()
        self._instance, self._home = instance, home
        self._daemon = QueuedRunCoordinatorDaemon(DEQUEUE_SECONDS)
        self._workspace: WorkspaceProcessContext | None = None
        self._dequeue_at = self._monitor_at = 0.0

    def turn(self) -> None:
        """Launch what the instance's limits allow, unless a daemon is there to do it."""
        if time.monotonic() < self._dequeue_at:
            return
        self._dequeue_at = time.monotonic() + DEQUEUE_SECONDS
        if self._daemon_is_up():
            return
        try:
            turn = _queue_lock(self._home).acquire(blocking=False)
        except TimeoutError:
            return
        with turn:
            reap_killed_runs(self._instance, self._home)
            if self._instance.get_runs_count(dg.RunsFilter(statuses=[dg.DagsterRunStatus.QUEUED])):
                list(self._daemon.run_iteration(self._live_workspace()))
            if time.monotonic() >= self._monitor_at and self._instance.run_monitoring_enabled:
                self._monitor_at = time.monotonic() + MONITOR_SECONDS
                workspace, logger = self._live_workspace(), logging.getLogger(__name__)
                list(execute_run_monitoring_iteration(workspace, logger))

    def _daemon_is_up(self) -> bool:
        beat = self._instance.get_daemon_heartbeats().get(self._daemon.daemon_type())
        return beat is not None and time.time() - beat.timestamp < SILENT_DAEMON_SECONDS

    def _live_workspace(self) -> WorkspaceProcessContext:
        """With a code server that has died, every queued run would fail at its launch."""
        if self._workspace is None:
            target = WorkspaceFileTarget([str(workspace_file())])
            workspace = WorkspaceProcessContext(
                self._instance, target, code_server_log_level="WARNING"
            )
            self._workspace = self.enter_context(workspace)
        if not _answers(self._workspace):
            self._workspace.reload_workspace()
        return self._workspace


def _answers(workspace: WorkspaceProcessContext) -> bool:
    locations = workspace.create_request_context().code_locations
    try:
        for location in locations:
            if isinstance(location, GrpcServerCodeLocation):
                location.client.ping("")
    except DagsterUserCodeUnreachableError:
        return False
    return bool(locations)


def _queue_lock(home: Home) -> FileLock:
    return FileLock(home.locks / "queue.lock")


def _forget_heartbeats(home: Home) -> None:
    with open_instance(home) as instance:
        instance.wipe_daemon_heartbeats()
