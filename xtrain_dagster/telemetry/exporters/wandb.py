"""Metrics and settings to Weights & Biases: a W&B run for each job, grouped by training run."""

import re
from collections.abc import Sequence

import wandb

from xtrain_dagster.recipe.telemetry import Wandb
from xtrain_dagster.telemetry.exporters.sink import ExportSettings, scalars, settings_in
from xtrain_dagster.telemetry.journal import Line


class WandbSink:
    def __init__(self, exporter: Wandb, settings: ExportSettings) -> None:
        folder = exporter.dir.expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        self._run = wandb.init(
            # W&B refuses these characters in a project's name.
            project=re.sub(r"[/\\#?%:]", "_", exporter.project or settings.application_name),
            entity=exporter.entity,
            name=settings.run_name,
            group=settings.session_name,
            id=settings.job,
            dir=folder,
            mode=exporter.mode,
            # What W&B would gather by itself describes this process, and not the trainer.
            settings=wandb.Settings(
                console="off",
                disable_code=True,
                disable_git=True,
                x_disable_meta=True,
                x_disable_stats=True,
                x_save_requirements=False,
            ),
        )
        self._run.define_metric("*", step_metric="step")

    def send(self, lines: Sequence[Line]) -> None:
        for line in lines:
            if values := settings_in(line):
                self._run.config.update(values, allow_val_change=True)
            if figures := scalars(line):
                self._run.log({**figures, "step": line.step})

    def close(self, succeeded: bool) -> None:
        self._run.finish(exit_code=0 if succeeded else 1)
