"""The asset of a recipe's `predict` section, and the sensor that keeps it up to date."""

import time

import dagster as dg

from xtrain_dagster.assets.automation import is_busy
from xtrain_dagster.assets.step import StepReporter, fail_step, report_result
from xtrain_dagster.base.errors import StageError, XtrainError, as_expected
from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.base.record import Record
from xtrain_dagster.pipeline.automation.attempt import Attempts
from xtrain_dagster.pipeline.graph import STAGES
from xtrain_dagster.recipe.catalog import ADHOC
from xtrain_dagster.recipe.load import RecipeFile, load_recipe
from xtrain_dagster.resources.monitor import Monitor
from xtrain_dagster.resources.run_history import is_starting
from xtrain_dagster.resources.run_options import RunOptions
from xtrain_dagster.resources.store import StoreResource

PREDICTIONS = "predictions"
TRY_AGAIN_SECONDS = 3600
"""After a prediction that failed or was killed."""


class PredictionCursor(Record):
    key: str = ""
    seen_at: float = 0.0


def predictions_asset(
    file: RecipeFile, partitions: dg.DynamicPartitionsDefinition | None = None
) -> dg.AssetsDefinition:
    """With `partitions`, for a recipe from outside the recipes folder."""
    group = ADHOC if partitions else file.name

    @dg.asset(
        key=[group, PREDICTIONS],
        deps=[dg.AssetKey([group, STAGES.last.name])],
        group_name=group,
        description="The rows of `predict.path`, each with the live release's answer.",
        partitions_def=partitions,
    )
    def predictions(
        context: dg.AssetExecutionContext,
        launchpad: RunOptions,
        store: StoreResource,
        monitor: dg.ResourceParam[Monitor],
    ) -> dg.MaterializeResult[None]:
        from xtrain_dagster.runtime.prediction import predict_section

        launchpad.hold(context.run, store)
        monitor.started(PREDICTIONS)
        began, reporter = time.monotonic(), StepReporter(context, monitor, PREDICTIONS)
        try:
            result = predict_section(load_recipe(file.path, launchpad.overrides), reporter)
        except Exception as error:
            failure = StageError(f"The release stands, but predict failed. {as_expected(error)}")
            monitor.failed(PREDICTIONS, failure)
            fail_step(failure if isinstance(error, XtrainError) else error)
        return report_result(context, monitor, result, began)

    return predictions


def predictions_job(file: RecipeFile) -> dg.JobDefinition:
    return dg.define_asset_job(  # type: ignore[return-value]  # Definitions resolves it.
        f"{file.name}_{PREDICTIONS}",
        [dg.AssetKey([file.name, PREDICTIONS])],
        description="Answers predict.path with the live release, and trains nothing.",
        executor_def=dg.in_process_executor,
    )


def predictions_sensor(file: RecipeFile, job: str) -> dg.SensorDefinition:
    automation = file.recipe.automation
    is_on = automation.nightly or automation.on_new_data

    @dg.sensor(
        name=f"{file.name}_on_new_input",
        job_name=job,
        minimum_interval_seconds=int(min(30, max(5, automation.settle_seconds))),
        default_status=dg.DefaultSensorStatus("RUNNING" if is_on else "STOPPED"),
        description="Predicts when predict.path or the live release has changed and then settled.",
    )
    def sensor(
        context: dg.SensorEvaluationContext, store: StoreResource
    ) -> dg.RunRequest | dg.SkipReason:
        from xtrain_dagster.pipeline.predict.standing import StandingRequest

        instance = context.instance
        if is_starting(instance, job) or is_busy(instance, Attempts(store.home, file.name)):
            return dg.SkipReason("Waiting for the current run to end.")
        try:
            standing = StandingRequest(load_recipe(file.path), store.home)
        except XtrainError as error:
            return dg.SkipReason(str(error))
        if standing.done():
            context.update_cursor("{}")
            return dg.SkipReason("Neither the input nor the live release has changed.")
        cursor = PredictionCursor.model_validate_json(context.cursor or "{}")
        if cursor.key != standing.key:
            cursor = PredictionCursor(key=standing.key, seen_at=time.time())
            context.update_cursor(cursor.model_dump_json())
        if (still := time.time() - cursor.seen_at) < automation.settle_seconds:
            return dg.SkipReason("Something has changed. Waiting for it to settle.")
        return dg.RunRequest(hash_value([cursor.model_dump(), still // TRY_AGAIN_SECONDS])[:16])

    return sensor
