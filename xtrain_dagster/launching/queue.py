"""Putting runs of `adhoc/` into Dagster's queue, and following them from outside."""

import logging
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, cast

import dagster as dg

from xtrain_dagster.assets.assembly import build_definitions
from xtrain_dagster.base.device import Device
from xtrain_dagster.base.home import Home
from xtrain_dagster.base.record import Record
from xtrain_dagster.launching.run import add_adhoc_recipe, run_config, select_stages
from xtrain_dagster.recipe.catalog import ADHOC, name_of
from xtrain_dagster.recipe.load import load_recipe
from xtrain_dagster.resources.dagster_private import cancel_run, enqueue_run
from xtrain_dagster.resources.run_history import job_name
from xtrain_dagster.resources.run_options import DEVICE_TAG, JOB_TAG

Status = dg.DagsterRunStatus
Phase = Literal["waiting", "running", "succeeded", "failed", "cancelled"]
PHASES: dict[Status, Phase] = {
    Status.QUEUED: "waiting",
    Status.STARTING: "waiting",
    Status.SUCCESS: "succeeded",
    Status.FAILURE: "failed",
    Status.CANCELED: "cancelled",
}


class QueuedRun(Record):
    phase: Phase
    started_at: datetime | None
    ended_at: datetime | None
    device: Device | None
    """Known from its first step on."""

    @property
    def has_ended(self) -> bool:
        return self.phase not in ("waiting", "running")

    @property
    def seconds(self) -> float:
        began, ended = self.started_at, self.ended_at
        return (ended - began).total_seconds() if began and ended else 0.0


class Queue:
    def __init__(self, instance: dg.DagsterInstance, home: Home) -> None:
        self._instance, self._home = instance, home
        self._job = build_definitions([], home).resolve_job_def(job_name(ADHOC))

    def submit(
        self, run_id: str, recipe: Path, to: str, label: str, launchpad: Mapping[str, object]
    ) -> None:
        """Queue the recipe's stages up to `to`. A second call completes one that was cut off."""
        overrides = cast("Mapping[str, object]", launchpad.get("overrides", {}))
        stages = select_stages(load_recipe(recipe, overrides).recipe, to, (), ())
        if not self._instance.has_run(run_id):
            add_adhoc_recipe(self._instance, self._home, recipe)
        assets = [dg.AssetKey([ADHOC, name]) for name in stages]
        tags = {"dagster/partition": name_of(recipe), JOB_TAG: label}
        enqueue_run(self._instance, self._job, run_id, assets, run_config(launchpad), tags)

    def queued(self) -> set[str]:
        return set(self._instance.get_run_ids(dg.RunsFilter(statuses=[Status.QUEUED])))

    def find(self, run_id: str) -> QueuedRun | None:
        """None for a run that has not been submitted."""
        record = self._instance.get_run_record_by_id(run_id)
        if record is None or record.dagster_run.status == Status.NOT_STARTED:
            return None
        device = record.dagster_run.tags.get(DEVICE_TAG)
        return QueuedRun(
            phase=PHASES.get(record.dagster_run.status, "running"),
            started_at=_moment(record.start_time),
            ended_at=_moment(record.end_time),
            device=Device.model_validate_json(device) if device else None,
        )

    def cancel(self, run_id: str, partition: str) -> None:
        """Ask the run to stop. It may be asked again, until `find` says that it has."""
        instance = self._instance
        run = instance.get_run_by_id(run_id)
        if run is None or run.is_finished or run.status == Status.CANCELING:
            return
        # A daemon may be launching it at this moment. It then finds no recipe to run.
        if run.status != Status.STARTED:
            self._home.path_note(partition).unlink(missing_ok=True)
        if run.status == Status.NOT_STARTED:
            instance.report_run_canceled(run)
        else:
            cancel_run(instance, run_id)

    def log(self, run_id: str, cursor: str | None) -> tuple[list[tuple[datetime, str]], str | None]:
        """What the run has said since `cursor`, and the cursor to go on from."""
        found = self._instance.get_records_for_run(run_id, cursor)
        entries = [record.event_log_entry for record in found.records]
        lines = [
            (datetime.fromtimestamp(entry.timestamp, UTC), text)
            for entry in entries
            for text in _log_lines(entry)
        ]
        return lines, found.cursor if entries else cursor


def _log_lines(entry: dg.EventLogEntry) -> Iterator[str]:
    """An event's lines in the job's log. Most events are bookkeeping, and have none."""
    stage = f"{entry.step_key.removeprefix(f'{ADHOC}__')}: " if entry.step_key else ""
    event = entry.dagster_event
    if event is None:
        if entry.level != logging.DEBUG and not entry.user_message.startswith("[pipes]"):
            yield stage + entry.user_message
    elif event.is_step_start:
        yield f"{stage}started"
    elif made := entry.asset_materialization:
        yield f"{stage}{made.metadata['status'].value}"
    elif event.is_step_failure:
        failure = event.step_failure_data
        said = failure.user_failure_data and failure.user_failure_data.description
        error = failure.error and (failure.error.cause or failure.error)
        is_stop = error and error.cls_name == dg.DagsterExecutionInterruptedError.__name__
        yield stage + (said or (error.message.strip() if error and not is_stop else "stopped"))
    elif event.is_run_failure:
        yield event.message or "The run has ended."
    elif event.is_engine_event and (error := event.engine_event_data.error):
        yield error.message.strip()


def _moment(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)
