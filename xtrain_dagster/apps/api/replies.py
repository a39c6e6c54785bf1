"""What the API answers about a job. The dialects differ in a status word and in checkpoints."""

import math
from datetime import datetime
from typing import Literal
from urllib.parse import urlencode

from pydantic import JsonValue

from xtrain_dagster.apps.api.artifacts import Made, files_of
from xtrain_dagster.apps.api.jobs import CHECKPOINT_PREFIX, ApiJob, JobFolder
from xtrain_dagster.base.record import Record
from xtrain_dagster.core.model_names import HUB_PREFIX
from xtrain_dagster.pipeline.trial import Trial, read_trials
from xtrain_dagster.stages.train.metrics import CheckpointMetrics

Dialect = Literal["classic", "v1"]
FILE_ROUTE = "/v1/post-training/job/artifacts/file"


class Submitted(Record):
    job_uuid: str


class JobList(Record):
    data: list[Submitted]


class LogLines(Submitted):
    log_lines: list[str]


class TrainingMetrics(Record):
    epoch: int | None
    train_loss: float | None
    validation_loss: float | None
    perplexity: float | None


class Checkpoint(Record):
    """The fields of both dialects."""

    identifier: str
    post_training_job_id: str
    created_at: datetime
    iters: int
    epoch: int | None
    path: str
    base_model: str | None
    """For an adapter, what to load it onto."""
    training_metrics: TrainingMetrics


class JobStatus(Submitted):
    status: Literal["scheduled", "running", "in_progress", "completed", "failed", "cancelled"]
    scheduled_at: datetime
    started_at: datetime | None
    completed_at: datetime | None
    resources_allocated: dict[str, JsonValue]
    checkpoints: list[Checkpoint]
    error: str | None
    ignored: dict[str, str]
    notices: list[str]
    run_id: str | None
    trials: list[Trial]


class File(Record):
    name: str
    bytes: int
    url: str


class Artifacts(Submitted):
    checkpoints: list[Checkpoint]
    metrics: dict[str, JsonValue]
    evaluations: dict[str, JsonValue]
    trials: list[Trial]
    files: list[File]


def status_of(folder: JobFolder, dialect: Dialect) -> JobStatus:
    job, state, made = folder.job(), folder.state(), _made_by(folder)
    return JobStatus(
        job_uuid=job.job_uuid,
        status="running" if (dialect, state.status) == ("classic", "in_progress") else state.status,
        scheduled_at=job.scheduled_at,
        started_at=state.started_at,
        completed_at=state.completed_at,
        resources_allocated=state.resources,
        checkpoints=_checkpoints(folder, job, made, dialect),
        error=state.error,
        ignored=job.ignored,
        notices=[*job.notices, *(made.notices if made else ())],
        run_id=state.run_id,
        trials=_trials(folder),
    )


def artifacts_of(folder: JobFolder, dialect: Dialect) -> Artifacts:
    job, made = folder.job(), _made_by(folder)
    return Artifacts(
        job_uuid=job.job_uuid,
        checkpoints=_checkpoints(folder, job, made, dialect),
        metrics=made.metrics if made else {},
        evaluations=made.evaluations if made else {},
        trials=_trials(folder),
        files=[
            File(
                name=name,
                bytes=path.stat().st_size,
                url=f"{FILE_ROUTE}?{urlencode({'job_uuid': job.job_uuid, 'name': name})}",
            )
            for name, path in files_of(folder).items()
        ],
    )


def _made_by(folder: JobFolder) -> Made | None:
    return Made.read(folder.made) if folder.weights() else None


def _trials(folder: JobFolder) -> list[Trial]:
    """Without the one that a cancellation cut off."""
    has_ended, trials = folder.state().has_ended, read_trials(folder.path / "search" / "trials")
    return [trial for trial in trials if not (has_ended and trial.state == "running")]


def _checkpoints(
    folder: JobFolder, job: ApiJob, made: Made | None, dialect: Dialect
) -> list[Checkpoint]:
    if made is None or (weights := folder.weights()) is None:
        return []
    figures = CheckpointMetrics.of(made)
    step, loss = figures.best_step or figures.steps, figures.eval_loss
    epoch = math.ceil(step / figures.steps_per_epoch) if figures.steps_per_epoch else None
    perplexity = None
    if figures.method != "dpo" and loss is not None and loss < 700:  # exp would overflow.
        perplexity = math.exp(loss)
    metrics = TrainingMetrics(
        epoch=epoch, train_loss=figures.train_loss, validation_loss=loss, perplexity=perplexity
    )
    checkpoint = Checkpoint(
        identifier=CHECKPOINT_PREFIX + job.job_uuid,
        post_training_job_id=job.job_uuid,
        created_at=made.created_at,
        iters=step,
        epoch=epoch,
        path=weights.as_uri() if dialect == "classic" else str(weights),
        base_model=job.base_model.removeprefix(HUB_PREFIX) if weights.name == "adapter" else None,
        training_metrics=metrics,
    )
    return [checkpoint]
