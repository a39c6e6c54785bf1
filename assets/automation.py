"""Each recipe's job, schedule and sensor on new data, and the sensor that follows runs up."""

import time
from collections.abc import Sequence
from datetime import UTC, datetime

import dagster as dg

from xtrain_dagster.base.errors import UsageError, XtrainError
from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.base.home import Home
from xtrain_dagster.base.record import Record
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.pipeline.automation import alert_texts
from xtrain_dagster.pipeline.automation.alerts import Log, deliver, heartbeat
from xtrain_dagster.pipeline.automation.attempt import Attempt, Attempts, Watched
from xtrain_dagster.pipeline.automation.due import follow_up_at, schedule_skip, sensor_skip, watched
from xtrain_dagster.pipeline.automation.waiting import rows_waiting
from xtrain_dagster.recipe.catalog import BrokenRecipe
from xtrain_dagster.recipe.load import RecipeFile, load_recipe
from xtrain_dagster.resources.gpu import RocmGpu
from xtrain_dagster.resources.run_history import is_starting, job_name, reap_killed_runs
from xtrain_dagster.resources.run_options import RunOptions
from xtrain_dagster.resources.store import StoreResource

ASK_AGAIN_SECONDS = 300
"""A run that was asked for and left no trace, having died at its start, is asked for again."""
CARETAKER = "caretaker"
CARETAKER_SECONDS = 15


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
        if _is_busy(context.instance, attempts):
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
        if now != cursor.seen:
            cursor = Cursor(seen=now, seen_at=time.time())
            context.update_cursor(cursor.model_dump_json())
        if _is_busy(context.instance, attempts):
            return dg.SkipReason("Waiting for the current run to end.")
        last = attempts.last(whole=True)
        if reason := sensor_skip(invocation, last, now):
            return dg.SkipReason(reason)
        if (still := time.time() - cursor.seen_at) < automation.settle_seconds:
            return dg.SkipReason("The data has changed. Waiting for it to settle.")
        asked = hash_value([cursor.seen_at, last and last.run_id, invocation.file.sha256])[:16]
        if cursor.too_few and cursor.too_few[0] == asked:
            return dg.SkipReason(cursor.too_few[1])
        if reason := _too_few(invocation, last, now):
            counted = cursor.model_copy(update={"too_few": (asked, reason)})
            context.update_cursor(counted.model_dump_json())
            return dg.SkipReason(reason)
        return dg.RunRequest(run_key=f"{asked}-{still // ASK_AGAIN_SECONDS:.0f}")

    return sensor


def _is_busy(instance: dg.DagsterInstance, attempts: Attempts) -> bool:
    return is_starting(instance, job_name(attempts.recipe)) or attempts.is_running()


def _as_it_is_now(file: RecipeFile, store: StoreResource, gpu: RocmGpu) -> Invocation:
    """A run reads the file anew. So must a tick, or after an edit they would never agree."""
    try:
        return RunOptions().invocation(load_recipe(file.path), store, gpu)
    except UsageError as error:
        raise dg.Failure(str(error)) from None


def _too_few(invocation: Invocation, last: Attempt | None, now: Watched) -> str | None:
    """Rows wait only after a success, and only if they are all that has changed."""
    least = invocation.recipe.automation.min_new_rows
    if least == 1:
        return None
    if last and not (last.succeeded and last.watched and last.watched.model == now.model):
        return None
    waiting = rows_waiting(invocation.file, invocation.home, last.rows if last else None)
    if waiting is None or waiting.withdrawn or waiting.new >= least:
        return None
    return f"{waiting.new:,} new rows are waiting. automation.min_new_rows is {least:,}."


def caretaker(
    name: str,
    catalog: Sequence[RecipeFile | BrokenRecipe],
    jobs: Sequence[dg.JobDefinition],
    *,
    shared: bool,
) -> dg.SensorDefinition:
    @dg.sensor(
        name=name,
        jobs=jobs or None,
        minimum_interval_seconds=CARETAKER_SECONDS,
        default_status=dg.DefaultSensorStatus.RUNNING,
        description="Retries transient faults, starts the full retrain after a refused warm start, "
        "and sends the alerts that no run is there to send.",
    )
    def sensor(
        context: dg.SensorEvaluationContext, store: StoreResource
    ) -> list[dg.RunRequest] | dg.SkipReason:
        home, log, requests = store.home, context.log.warning, []
        reap_killed_runs(context.instance, home, shared=shared)
        for recipe in catalog:
            try:
                _queue_alerts(recipe, home, log)
                if isinstance(recipe, RecipeFile):
                    requests += _follow_up(recipe, home, context.instance)
            except XtrainError as error:  # One damaged registry must not silence the others.
                log(str(error))
        deliver(home, log)
        return requests or dg.SkipReason("No run needs following up.")

    return sensor


def _queue_alerts(recipe: RecipeFile | BrokenRecipe, home: Home, log: Log) -> None:
    attempts = Attempts(home, recipe.name)
    alert_texts.tell_if_killed(attempts, log)
    if isinstance(recipe, RecipeFile):
        automation = recipe.recipe.automation
        alert_texts.forget_broken(home, recipe.name)
    elif last := attempts.read(whole=False):
        automation = last.automation
        alert_texts.tell_broken(home, recipe, automation, log)
    else:
        return
    alert_texts.tell_if_stale(home, recipe.name, automation, datetime.now(UTC), log)


def _follow_up(file: RecipeFile, home: Home, instance: dg.DagsterInstance) -> list[dg.RunRequest]:
    attempts = Attempts(home, file.name)
    last = attempts.last(whole=True)
    due = last and follow_up_at(last, file.recipe.automation)
    if not last or not due or due > datetime.now(UTC) or _is_busy(instance, attempts):
        return []
    late = (datetime.now(UTC) - due).total_seconds() // ASK_AGAIN_SECONDS
    tags = {"xtrain/follows": last.run_id}
    return [dg.RunRequest(f"{last.run_id}-{late:.0f}", job_name=job_name(file.name), tags=tags)]
