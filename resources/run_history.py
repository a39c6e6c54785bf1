"""Failing the Dagster runs whose process was killed, and deleting old ones."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path

import dagster as dg
from filelock import FileLock

from xtrain_dagster.base.home import Home

Status = dg.DagsterRunStatus
UNHELD_SECONDS = 120
"""How long a started run may be silent before its first step or after its last."""


@contextmanager
def holding(home: Home, run_id: str, *, whole: bool = False) -> Iterator[None]:
    """Hold a lock for as long as a run's steps live in this process, or else the `whole` run."""
    with FileLock(path := _lock_file(home, run_id, whole=whole), thread_local=False):
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def reap_killed_runs(instance: dg.DagsterInstance, home: Home, *, shared: bool = False) -> None:
    """Dagster misses the death of a run whose launcher died too. It would fill the queue.

    `shared`: the instance has other projects' runs too, which take no lock of ours.
    """
    for run in instance.get_runs(dg.RunsFilter(statuses=[Status.STARTED, Status.CANCELING])):
        if has_own_pod(run) and instance.run_monitoring_enabled:
            continue  # Dagster asks the cluster, which also knows why the pod ended.
        of_steps, of_run = (_lock_file(home, run.run_id, whole=whole) for whole in (False, True))
        path = of_run if of_run.exists() else of_steps
        if not path.exists() and (shared or _silence(instance, run.run_id) < UNHELD_SECONDS):
            continue
        try:
            with FileLock(path, blocking=False):
                current = instance.get_run_by_id(run.run_id)
                if current and not current.is_finished:
                    instance.report_run_failed(current, "The process of this run was killed.")
                of_steps.unlink(missing_ok=True)
                of_run.unlink(missing_ok=True)
        except TimeoutError:
            continue


def has_own_pod(run: dg.DagsterRun) -> bool:
    return "dagster/image" in run.tags


def job_name(group: str) -> str:
    return f"{group}_pipeline"


def is_starting(instance: dg.DagsterInstance, job: str) -> bool:
    """Whether a run of this job is on its way to taking the recipe's lock."""
    statuses = [Status.QUEUED, Status.STARTING, Status.STARTED]
    # One that was created long ago and never submitted is not coming.
    lately = datetime.now(UTC) - timedelta(seconds=UNHELD_SECONDS)
    created = dg.RunsFilter(job_name=job, statuses=[Status.NOT_STARTED], created_after=lately)
    submitted = dg.RunsFilter(job_name=job, statuses=statuses)
    return bool(instance.get_runs_count(created) or instance.get_runs_count(submitted))


def forget_runs(
    instance: dg.DagsterInstance, days: float, job: str | None = None, *, dry_run: bool = False
) -> int:
    """Delete ended runs older than this, but for those that an asset's page shows."""
    ended = [Status.SUCCESS, Status.FAILURE, Status.CANCELED]
    before = datetime.now(UTC) - timedelta(days=days)
    old = instance.get_run_ids(dg.RunsFilter(job_name=job, statuses=ended, updated_before=before))
    latest = instance.get_latest_materialization_events(instance.get_asset_keys()) if old else {}
    unwanted = set(old) - {event.run_id for event in latest.values() if event}
    if dry_run:
        return len(unwanted)
    for run_id in unwanted:
        instance.delete_run(run_id)
        # On SQLite each run has a database of its own, which Dagster empties and leaves.
        if shard := getattr(instance.event_log_storage, "path_for_shard", None):
            for suffix in ("", "-wal", "-shm"):
                Path(shard(run_id) + suffix).unlink(missing_ok=True)
    return len(unwanted)


def _lock_file(home: Home, run_id: str, *, whole: bool) -> Path:
    return home.locks / f"run-{run_id}{'-whole' if whole else ''}.lock"


def _silence(instance: dg.DagsterInstance, run_id: str) -> float:
    newest = instance.get_records_for_run(run_id, limit=1, ascending=False).records
    return time.time() - newest[0].timestamp if newest else 0.0
