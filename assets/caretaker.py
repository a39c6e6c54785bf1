"""The sensor that is always on: it retries failed runs, watches traffic and sends alerts."""

from collections.abc import Sequence
from datetime import UTC, datetime

import dagster as dg

from xtrain_dagster.assets.automation import ASK_AGAIN_SECONDS, is_busy
from xtrain_dagster.base.errors import XtrainError
from xtrain_dagster.base.home import Home
from xtrain_dagster.pipeline.automation import alert_texts
from xtrain_dagster.pipeline.automation.alerts import Log, deliver
from xtrain_dagster.pipeline.automation.attempt import Attempts
from xtrain_dagster.pipeline.automation.due import follow_up_at
from xtrain_dagster.pipeline.automation.traffic_alerts import TrafficWatch
from xtrain_dagster.recipe.catalog import BrokenRecipe
from xtrain_dagster.recipe.load import RecipeFile
from xtrain_dagster.resources.run_history import job_name, reap_killed_runs
from xtrain_dagster.resources.store import StoreResource

CARETAKER = "caretaker"
EVERY_SECONDS = 15


def caretaker(
    name: str,
    catalog: Sequence[RecipeFile | BrokenRecipe],
    jobs: Sequence[dg.JobDefinition],
    *,
    shared: bool,
) -> dg.SensorDefinition:
    traffic = TrafficWatch()

    @dg.sensor(
        name=name,
        jobs=jobs or None,
        minimum_interval_seconds=EVERY_SECONDS,
        default_status=dg.DefaultSensorStatus.RUNNING,
        description="Retries transient faults, starts the full retrain after a refused warm start, "
        "expires captures, watches for drift, and sends the alerts that no run is there to send.",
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
        traffic.look(home, [each for each in catalog if isinstance(each, RecipeFile)], log)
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
    if not last or not due or due > datetime.now(UTC) or is_busy(instance, attempts):
        return []
    late = (datetime.now(UTC) - due).total_seconds() // ASK_AGAIN_SECONDS
    tags = {"xtrain/follows": last.run_id}
    return [dg.RunRequest(f"{last.run_id}-{late:.0f}", job_name=job_name(file.name), tags=tags)]
