"""A finished training run as the checkpoint's folder, metrics and notices."""

import shutil

from pydantic import JsonValue

from xtrain_dagster.stages.train import notices
from xtrain_dagster.stages.train.export import export
from xtrain_dagster.stages.train.fast.forward import FastPath
from xtrain_dagster.stages.train.history import HISTORY, History
from xtrain_dagster.stages.train.learner import attention_implementation
from xtrain_dagster.stages.train.objectives.objective import Setup
from xtrain_dagster.stages.train.pins import CheckpointJob
from xtrain_dagster.stages.train.plan import TUNING
from xtrain_dagster.stages.train.summary import page
from xtrain_dagster.stages.train.warm_start import account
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
    metrics: dict[str, JsonValue] = {
        **timing.metrics(),
        "train_loss": history.loss_sum / history.step,
        "eval_loss": history.best["loss"] if history.best else None,
        "best_step": int(history.best["step"]) if history.best else None,
        "steps": history.step,
        "steps_per_epoch": setup.steps.per_epoch,
        "tokens": history.tokens,
        "computed_tokens": history.computed_tokens,
        "tokens_per_second": history.tokens / history.seconds,
        "train_runtime": history.seconds,
        "train_rows": len(setup.steps.table),
        "eval_rows": len(setup.validation or ()),
        "device": device.kind,
        "devices": learner.group.size,
        "parallelism": learner.spread.name,
        "backend": recipe.train.backend,
        "method": recipe.train.method.kind,
        "trained_parameters": sum(weight.numel() for weight in learner.trained.values()),
        "dtype": learner.dtype,
        "path": "fast" if fast else "plain",
        "micro_batch_tokens": learner.tuning.micro_batch_tokens,
        "gradient_checkpointing": learner.has_recomputed,
        "kernels": learner.tuning.kernels,
        "attention": attention,
        "threads": learner.tuning.threads,
    }
    if job.parent:
        metrics["warm_start"] = account(setup.steps.table, job.parent)
    history.write(job.out / HISTORY)
    for name in (JOURNAL, TUNING):
        if (setup.state / name).exists():
            shutil.copy(setup.state / name, job.out / name)
    (job.out / PAGE).write_text(f"{page(history, metrics)}\n{timing.markdown()}", encoding="utf-8")
    said = (
        *notices.short_run(recipe, setup.steps),
        *notices.outcome(recipe, history, setup.steps.total),
        *learner.notices,
        *notices.substituted(recipe, device, learner.dtype, attention),
        *notices.unapplied(recipe, device, setup.steps.total),
        *timing.notices,
    )
    return Output(identity=identity, metrics=metrics, notices=said)
