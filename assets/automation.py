"""Each recipe's job, its nightly schedule and its sensor on new data."""

import time

import dagster as dg

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.base.record import Record
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.pipeline.automation.alerts import heartbeat
from xtrain_dagster.pipeline.automation.attempt import Attempts
from xtrain_dagster.pipeline.automation.due import (
    schedule_skip,
    sensor_skip,
    too_few,
    waits_for_rows,
)
from xtrain_dagster.pipeline.automation.stamp import Watched, watched
from xtrain_dagster.recipe.load import RecipeFile, load_recipe
from xtrain_dagster.resources.gpu import RocmGpu
from xtrain_dagster.resources.run_history import is_starting, job_name
from xtrain_dagster.resources.run_options import RunOptions
from xtrain_dagster.resources.store import StoreResource

ASK_AGAIN_SECONDS = 300
"""A run that was asked for and left no trace, having died at its start, is asked for again."""


class Cursor(Record):
    seen: Watched | None = None
    seen_at: float = 0.0
    too_few: tuple[str, str] | None = None
    """What was last counted, and the reason to wait that the count gave."""


def schedule_name(recipe: str) -> str:
    return f"{recipe}_nightly"


def sensor_name(recipe: str) -> str:
    return f"{recipe}_on_new_data"


def group_job(group: str) -> dg.JobDefinition:
    return dg.define_asset_job(  # type: ignore[return-value]  # Definitions resolves it.
        job_name(group),
        dg.AssetSelection.groups(group),
        description=f"Every stage of {group}. Only what changed is built again.",
        # Heavy work is in workers already, and a process for each step costs seconds.
        executor_def=dg.in_process_executor,
    )


def nightly_schedule(file: RecipeFile) -> dg.ScheduleDefinition:
    automation = file.recipe.automation

    @dg.schedule(
        name=schedule_name(file.name),
        job_name=job_name(file.name),
        cron_schedule=automation.cron,
        execution_timezone=automation.timezone,
        default_status=dg.DefaultScheduleStatus("RUNNING" if automation.nightly else "STOPPED"),
        description=f"Runs {file.name}, if anything has changed since its last run.",
    )
    def schedule(
        context: dg.ScheduleEvaluationContext, store: StoreResource, gpu: RocmGpu
    ) -> dg.RunRequest | dg.SkipReason:
        heartbeat(automation, context.log.warning)
        attempts = Attempts(store.home, file.name)
        if is_busy(context.instance, attempts):
            return dg.SkipReason("The recipe is running already.")
        reason = schedule_skip(_as_it_is_now(file, store, gpu), attempts.last(whole=True))
        return dg.SkipReason(reason) if reason else dg.RunRequest()

    return schedule


def new_data_sensor(file: RecipeFile) -> dg.SensorDefinition:
    automation = file.recipe.automation

    @dg.sensor(
        name=sensor_name(file.name),
        job_name=job_name(file.name),
        minimum_interval_seconds=int(min(30, max(5, automation.settle_seconds))),
        default_status=dg.DefaultSensorStatus("RUNNING" if automation.on_new_data else "STOPPED"),
        description=f"Runs {file.name} when its data or base model has changed and then settled.",
    )
    def sensor(
        context: dg.SensorEvaluationContext, store: StoreResource, gpu: RocmGpu
    ) -> dg.RunRequest | dg.SkipReason:
        heartbeat(automation, context.log.warning)
        invocation, attempts = _as_it_is_now(file, store, gpu), Attempts(store.home, file.name)
        cursor, now = Cursor.model_validate_json(context.cursor or "{}"), watched(invocation)
        if now.settling != cursor.seen:
            cursor = Cursor(seen=now.settling, seen_at=time.time())
            context.update_cursor(cursor.model_dump_json())
        if is_busy(context.instance, attempts):
            return dg.SkipReason("Waiting for the current run to end.")
        last = attempts.last(whole=True)
        if reason := sensor_skip(invocation, last, now):
            return dg.SkipReason(reason)
        if (still := time.time() - cursor.seen_at) < automation.settle_seconds:
            return dg.SkipReason("The data has changed. Waiting for it to settle.")
        live = invocation.registry.live_number()
        asked = hash_value([cursor.seen_at, last and last.run_id, invocation.file.sha256, live])[
            :16
        ]
        state = f"{asked}{now.feedback or ''}"
        if waits_for_rows(invocation, last, now):
            if cursor.too_few and cursor.too_few[0] == state:
                return dg.SkipReason(cursor.too_few[1])
            if reason := too_few(invocation, last):
                counted = cursor.model_copy(update={"too_few": (state, reason)})
                context.update_cursor(counted.model_dump_json())
                return dg.SkipReason(reason)
        return dg.RunRequest(run_key=f"{asked}-{still // ASK_AGAIN_SECONDS:.0f}")

    return sensor


def is_busy(instance: dg.DagsterInstance, attempts: Attempts) -> bool:
    return is_starting(instance, job_name(attempts.recipe)) or attempts.is_running()


def _as_it_is_now(file: RecipeFile, store: StoreResource, gpu: RocmGpu) -> Invocation:
    """A run reads the file anew. So must a tick, or after an edit they would never agree."""
    try:
        return RunOptions().invocation(load_recipe(file.path), store, gpu)
    except UsageError as error:
        raise dg.Failure(str(error)) from None
