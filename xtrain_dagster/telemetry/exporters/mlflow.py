"""Metrics and settings to MLflow. All jobs of a run share one MLflow run."""

import os
from collections.abc import Sequence
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Metric, RunTag

from xtrain_dagster.recipe.telemetry import Mlflow
from xtrain_dagster.telemetry.exporters.sink import ExportSettings, scalars, settings_in
from xtrain_dagster.telemetry.journal import Line


class MlflowSink:
    def __init__(self, exporter: Mlflow, settings: ExportSettings) -> None:
        uri = exporter.tracking_uri or os.getenv("MLFLOW_TRACKING_URI")
        if not uri:
            Path("out").mkdir(exist_ok=True)
            uri = "sqlite:///out/mlflow.db"
        self._client = client = MlflowClient(uri)
        name = exporter.experiment or settings.application_name
        known = client.get_experiment_by_name(name)
        experiment = known.experiment_id if known else client.create_experiment(name)
        tags = {"xtrain_session": settings.session_name}
        runs = client.search_runs([experiment], f"tags.xtrain_session = '{settings.session_name}'")
        run = (
            runs[0]
            if runs
            else client.create_run(experiment, tags=tags, run_name=settings.run_name)
        )
        self._run = run.info.run_id
        client.update_run(self._run, status="RUNNING")

    def send(self, lines: Sequence[Line]) -> None:
        metrics = [
            Metric(name, value, line.timestamp_msec, line.step)
            for line in lines
            for name, value in scalars(line).items()
        ]
        # Tags and not parameters, which a resumed job could not change.
        latest = {name: value for line in lines for name, value in settings_in(line).items()}
        tags = [RunTag(name, str(value)) for name, value in latest.items()]
        self._client.log_batch(self._run, metrics=metrics, tags=tags, synchronous=True)

    def close(self, succeeded: bool) -> None:
        self._client.set_terminated(self._run, "FINISHED" if succeeded else "KILLED")
