"""A finished training run as the checkpoint's folder, metrics and notices."""

import shutil

from xtrain_dagster.stages.train import notices
from xtrain_dagster.stages.train.export import export
from xtrain_dagster.stages.train.fast.forward import FastPath
from xtrain_dagster.stages.train.history import HISTORY, History
from xtrain_dagster.stages.train.learner import attention_implementation
from xtrain_dagster.stages.train.metrics import CheckpointMetrics
from xtrain_dagster.stages.train.objectives.objective import Setup
from xtrain_dagster.stages.train.pins import CheckpointJob
from xtrain_dagster.stages.train.plan import TUNING
from xtrain_dagster.stages.train.summary import page, shared_figures
from xtrain_dagster.store.entry import PAGE, Output
from xtrain_dagster.telemetry.recorder import Recorder
from xtrain_dagster.telemetry.run import JOURNAL


def finish(job: CheckpointJob, setup: Setup, history: History, telemetry: Recorder) -> Output:
    recipe, device, learner = job.recipe, job.invocation.device, setup.path.learner
    with setup.path.suspended():
        identity = export(learner, setup.tokenizer, job.pins.model, recipe, job.out)
    timing, fast = telemetry.summary(), isinstance(setup.path, FastPath)
    attention = attention_implementation(recipe, device, learner.dtype)
    attention = (learner.tuning.attention_backend or "sdpa") if fast else attention
    metrics = CheckpointMetrics(
        **shared_figures(job, setup.steps, history, timing),
        steps_per_epoch=setup.steps.per_epoch,
        computed_tokens=history.computed_tokens,
        eval_rows=len(setup.validation or ()),
        device=device.kind,
        devices=learner.group.size,
        parallelism=learner.spread.name,
        trained_parameters=sum(weight.numel() for weight in learner.trained.values()),
        dtype=learner.dtype,
        path="fast" if fast else "plain",
        micro_batch_tokens=learner.tuning.micro_batch_tokens,
        gradient_checkpointing=learner.has_recomputed,
        kernels=learner.tuning.kernels,
        attention=attention,
        threads=learner.tuning.threads,
    )
    history.write(job.out / HISTORY)
    for name in (JOURNAL, TUNING):
        if (setup.state / name).exists():
            shutil.copy(setup.state / name, job.out / name)
    (job.out / PAGE).write_text(page(history, metrics, timing), encoding="utf-8")
    said = (
        *notices.short_run(recipe, setup.steps),
        *notices.outcome(recipe, history, setup.steps.total),
        *learner.notices,
        *notices.substituted(recipe, device, learner.dtype, attention),
        *notices.unapplied(recipe, device, setup.steps.total),
        *timing.notices,
    )
    return Output(identity=identity, metrics=metrics.as_json(), notices=said)
