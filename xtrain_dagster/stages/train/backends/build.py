"""Building `checkpoint` with another trainer: set its folder up, run it, and take its weights."""

import os
import shutil
import signal
import subprocess
from dataclasses import replace
from pathlib import Path

import torch

from xtrain_dagster.base.errors import NO_ROOM_WORDS, StageError, TransientError, UsageError
from xtrain_dagster.core.stage import Reporter
from xtrain_dagster.models.config import read_config
from xtrain_dagster.models.weights import Weights
from xtrain_dagster.stages.train.backends import workplace
from xtrain_dagster.stages.train.backends.capabilities import with_whole_groups
from xtrain_dagster.stages.train.backends.checks import require_place
from xtrain_dagster.stages.train.backends.collect import collect
from xtrain_dagster.stages.train.backends.container import in_container, removal
from xtrain_dagster.stages.train.backends.feed import plan_feed
from xtrain_dagster.stages.train.backends.inside.orders import QUESTION, SNAPSHOTS, STATES
from xtrain_dagster.stages.train.backends.process import Ending, run_program
from xtrain_dagster.stages.train.backends.progress import (
    PROGRESS,
    Follower,
    SavedProgress,
    saved_progress,
)
from xtrain_dagster.stages.train.backends.report import report
from xtrain_dagster.stages.train.backends.scoring import answer
from xtrain_dagster.stages.train.backends.task import BASE, Backend, TrainingTask
from xtrain_dagster.stages.train.backends.trainers.table import BACKENDS
from xtrain_dagster.stages.train.batches import Steps, read_shards
from xtrain_dagster.stages.train.environment import (
    THREAD_VARIABLES,
    VISIBILITY,
    prepare_process,
    worker_environment,
)
from xtrain_dagster.stages.train.history import History
from xtrain_dagster.stages.train.notices import short_run
from xtrain_dagster.stages.train.pins import CheckpointJob
from xtrain_dagster.stages.train.rewards import load_rewards
from xtrain_dagster.stages.train.warm_start import at_lower_rate, new_and_replayed
from xtrain_dagster.store.entry import Output
from xtrain_dagster.telemetry.flops import flops_per_token
from xtrain_dagster.telemetry.recorder import Recorder
from xtrain_dagster.telemetry.run import JOURNAL, open_telemetry, training_config

SILENT = {
    **dict.fromkeys(("AXOLOTL_DO_NOT_TRACK", "DO_NOT_TRACK", "UNSLOTH_DISABLE_STATISTICS"), "1"),
    **dict.fromkeys(("HF_HUB_DISABLE_TELEMETRY", "HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE"), "1"),
    "UNSLOTH_AUTO_INSTALL": "0",
    "WANDB_MODE": "disabled",
}
"""Nothing is reported to anyone, and nothing fetched: all that a program needs is in its folder."""


def build(job: CheckpointJob, reporter: Reporter) -> Output:
    invocation = at_lower_rate(job.invocation, job.parent) if job.parent else job.invocation
    recipe, widened = with_whole_groups(invocation.recipe)
    job = replace(
        job,
        invocation=replace(invocation, file=invocation.file.model_copy(update={"recipe": recipe})),
    )
    backend = BACKENDS[recipe.train.backend]
    prepare_process(job.invocation)
    work = job.invocation.store.state_folder(job.key)
    with job.invocation.store.lock(f"state-{job.key}"):
        work.mkdir(parents=True, exist_ok=True)
        task, steps, skeleton = plan(job, work)
        progress = _progress(task, backend, reporter)
        task = replace(task, start=progress.history.step)
        for warning in short_run(recipe, steps):
            reporter.log(warning)
        with open_telemetry(
            recipe,
            task.device,
            work / JOURNAL,
            log=reporter.log,
            world_size=task.device.count,
            peak_memory=lambda: progress.peak_memory or 0,
        ) as telemetry:
            _configure(telemetry, task, steps, skeleton)
            if not progress.finished:
                _train(job, Follower(task, backend, progress, telemetry, reporter))
            collected = collect(job, task, backend, progress.history, telemetry, reporter)
        workplace.write_config(replace(task, start=0), backend, job.out)
        output = report(job, task, steps, progress, collected, telemetry.summary())
    return output.model_copy(update={"notices": (*widened, *output.notices)})


def plan(job: CheckpointJob, work: Path) -> tuple[TrainingTask, Steps, torch.nn.Module]:
    """Puts the model and the tokenizer into `work`. The module is the model's skeleton."""
    recipe, device, shards = job.recipe, job.invocation.device, job.inputs.token_shards.path
    if (table := read_shards(shards, "train")) is None:
        raise UsageError("No rows are left to train on. See why with: xtrain data show")
    if job.parent:
        table = new_and_replayed(table, job.parent, recipe.meta.seed)
    steps, start = Steps(table, recipe, device.count), starting_weights(job)
    place, skeleton = require_place(recipe.train.backend), workplace.skeleton_of(start)
    workplace.place_model(start, skeleton, job.pins.dtype, work)
    task = TrainingTask(
        recipe=recipe,
        device=device,
        dtype=job.pins.dtype,
        place=place,
        versions=place.versions(),
        work=work,
        start_from=start,
        model_config=read_config(Weights(name="", identity="", folder=work / BASE)),
        feed=plan_feed(steps, recipe, device.count),
        pad_id=workplace.place_tokenizer(shards, work, trust_remote_code=start.trust_remote_code),
        validation=read_shards(shards, "eval"),
    )
    return workplace.adapt(task, skeleton), steps, skeleton


def starting_weights(job: CheckpointJob) -> Weights:
    return job.parent.weights if job.parent and not job.recipe.train.adapter else job.pins.model


def _progress(task: TrainingTask, backend: Backend, reporter: Reporter) -> SavedProgress:
    progress = saved_progress(task.work)
    step, name = progress.history.step, task.recipe.train.backend
    needed = [backend.snapshot(task, kept) for kept in backend.snapshots(task) if kept <= step]
    needed.append((backend.snapshot if progress.finished else backend.state)(task, step))
    if step and all(map(Path.exists, needed)) and (progress.finished or backend.resumes(task)):
        reporter.log(f"Resuming after step {step} of {task.total}.")
        progress.finished |= step == task.total
        for later in range(step + 1, task.total + 1):  # Begun, and perhaps not whole.
            for folder in (backend.state(task, later), backend.snapshot(task, later)):
                shutil.rmtree(folder, ignore_errors=True)
        return progress
    if step:
        reporter.log(f"{name} cannot continue from step {step}, so it starts again.")
    for folder in (task.work / STATES, task.work / SNAPSHOTS):
        shutil.rmtree(folder, ignore_errors=True)
    (fresh := SavedProgress(history=History())).write(task.work / PROGRESS)
    return fresh


def _configure(
    telemetry: Recorder, task: TrainingTask, steps: Steps, skeleton: torch.nn.Module
) -> None:
    tokens, samples = sum(task.feed.lengths), min(steps.size, steps.units)
    config = training_config(
        task.recipe,
        task.device,
        dtype=task.dtype,
        global_batch_size=samples,
        micro_batch_size=min(samples, task.recipe.train.batch.per_device),
        steps=steps.total,
        samples=steps.total * samples,
        seq_length=tokens / steps.units,
        flops_per_token=flops_per_token(skeleton, tokens / len(steps.table)),
    )
    telemetry.configure(config)


def _train(job: CheckpointJob, follower: Follower) -> None:
    task, backend, name = follower.task, follower.backend, job.recipe.train.backend
    workplace.place_orders(task, backend, job, follower.progress.history.seconds)
    command = backend.command(task, workplace.write_config(task, backend, task.work))
    variables = _variables(task, job.pins.threads) | backend.variables(task) | SILENT
    clean_up: list[str] = []
    if task.place.image:
        outside = workplace.outside_folders(task)
        command = in_container(command, task, variables, outside)
        clean_up = removal(task)
        subprocess.run(clean_up, capture_output=True)  # One may be left from a power cut.
    rewards = load_rewards(job.invocation.file)

    def hear(line: str) -> None:
        if line.startswith(QUESTION):
            question = task.work / line.removeprefix(QUESTION).strip()
            answer(question, rewards, follower.progress.history.step, task.total)
        follower.hear(line)

    follower.reporter.log(f"Starting {name} from {task.place}.")
    ending = run_program(command, task.work, task.place.environment() | variables, hear, clean_up)
    step = follower.progress.history.step
    may_end = step == task.total or (step and job.recipe.train.max_runtime_seconds)
    if ending.status or not may_end or not backend.snapshot(task, step).exists():
        raise _failure(ending, follower)
    follower.finish()


def _variables(task: TrainingTask, threads: int) -> dict[str, str]:
    # The worker has these already, with the lease. A container gets only what is named.
    names = worker_environment(task.recipe, task.device)
    variables = {name: os.environ.get(name, value) for name, value in names.items()}
    if task.device.kind == "cpu":
        variables |= dict.fromkeys(VISIBILITY, "")
        variables |= dict.fromkeys(THREAD_VARIABLES, str(max(1, threads // task.device.count)))
    if task.device.count > 1:
        variables["OMP_PROC_BIND"] = "false"  # Or every rank would be bound to the same cores.
        variables |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo")
    return variables | {"PYTHONUNBUFFERED": "1"}


def _failure(ending: Ending, follower: Follower) -> StageError:
    task, name, said = follower.task, follower.task.recipe.train.backend, ending.last_lines
    saved = follower.saved_step if follower.backend.resumes(task) else 0
    onward = f"Run again to continue from step {saved} of {task.total}."
    if ending.was_stopped or abs(ending.status) % 128 == signal.SIGTERM:
        return TransientError(f"Training was stopped. {onward}")
    if abs(ending.status) % 128 == signal.SIGKILL:
        return TransientError(
            f"{name} was killed, which most often means that memory ran out. {onward}"
        )
    if any(words in said for words in NO_ROOM_WORDS):
        return TransientError(f"The disk is full. Free some space, as with xtrain gc. {onward}")
    if "out of memory" in said:
        return StageError(
            f"{task.device.name} ran out of memory in {name}. Lower train.batch.per_device and "
            "raise grad_accum to match, or lower data.seq_len."
        )
    return StageError(
        f"{name} ended with status {ending.status} after step {follower.progress.history.step} of "
        f"{task.total}. Its folder is {task.work}, and its output ends:\n{said}"
    )
