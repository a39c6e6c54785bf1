"""Building `checkpoint` with another trainer: set its folder up, run it, and take its weights."""

import json
import os
import signal
import subprocess
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

from xtrain_dagster.base.errors import NO_ROOM_WORDS, StageError, TransientError
from xtrain_dagster.base.files import write_atomically
from xtrain_dagster.core.stage import Reporter
from xtrain_dagster.models.config import read_config
from xtrain_dagster.models.weights import Weights
from xtrain_dagster.stages.train.backends import workplace
from xtrain_dagster.stages.train.backends.capabilities import with_whole_groups
from xtrain_dagster.stages.train.backends.checks import require_place
from xtrain_dagster.stages.train.backends.collect import collect
from xtrain_dagster.stages.train.backends.container import in_container, removal
from xtrain_dagster.stages.train.backends.feed import plan_feed
from xtrain_dagster.stages.train.backends.inside.orders import BASE, QUESTION
from xtrain_dagster.stages.train.backends.process import Ending, run_program
from xtrain_dagster.stages.train.backends.progress import ProgressReader, resume
from xtrain_dagster.stages.train.backends.report import report
from xtrain_dagster.stages.train.backends.task import TrainingTask
from xtrain_dagster.stages.train.backends.trainers.table import BACKENDS
from xtrain_dagster.stages.train.batches import Steps, read_shards
from xtrain_dagster.stages.train.environment import (
    THREAD_VARIABLES,
    VISIBILITY,
    prepare_process,
    worker_environment,
)
from xtrain_dagster.stages.train.notices import short_run
from xtrain_dagster.stages.train.pins import CheckpointJob, starting_weights
from xtrain_dagster.stages.train.rewards import RewardFunction, load_rewards
from xtrain_dagster.stages.train.warm_start import at_lower_rate, training_rows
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
    file = invocation.file.model_copy(update={"recipe": recipe})
    job = replace(job, invocation=replace(invocation, file=file))
    prepare_process(job.invocation)
    work = job.invocation.store.state_folder(job.key)
    with job.invocation.store.lock(f"state-{job.key}"):
        work.mkdir(parents=True, exist_ok=True)
        task = plan(job, work)
        progress = resume(task, reporter)
        task = replace(task, start=progress.history.step)
        for warning in short_run(recipe, task.steps):
            reporter.log(warning)
        with open_telemetry(
            recipe,
            task.device,
            work / JOURNAL,
            log=reporter.log,
            world_size=task.device.count,
            peak_memory=lambda: progress.peak_memory or 0,
        ) as telemetry:
            _configure(telemetry, task)
            if not progress.finished:
                _train(job, ProgressReader(task, progress, telemetry, reporter))
            collected = collect(job, task, progress.history, telemetry, reporter)
        replace(task, start=0).write_config(job.out)
        output = report(job, task, progress, collected, telemetry.summary())
    return output.model_copy(update={"notices": (*widened, *output.notices)})


def plan(job: CheckpointJob, work: Path) -> TrainingTask:
    """Puts the model and the tokenizer into `work`."""
    recipe, device, shards = job.recipe, job.invocation.device, job.inputs.token_shards.path
    steps, start = Steps(training_rows(job), recipe, device.count), starting_weights(job)
    place, skeleton = require_place(recipe.train.backend), workplace.skeleton_of(start)
    workplace.place_model(start, skeleton, job.pins.dtype, work)
    task = BACKENDS[recipe.train.backend](
        recipe=recipe,
        device=device,
        dtype=job.pins.dtype,
        place=place,
        versions=place.versions(),
        work=work,
        model_config=read_config(Weights(name="", identity="", folder=work / BASE)),
        skeleton=skeleton,
        steps=steps,
        feed=plan_feed(steps, recipe, device.count),
        pad_id=workplace.place_tokenizer(shards, work, trust_remote_code=start.trust_remote_code),
        validation=read_shards(shards, "eval"),
    )
    return workplace.adapt(task)


def _configure(telemetry: Recorder, task: TrainingTask) -> None:
    steps = task.steps
    tokens, samples = sum(task.feed.lengths), min(steps.size, steps.units)
    config = training_config(
        task.recipe,
        task.device,
        dtype=task.dtype,
        global_batch_size=samples,
        micro_batch_size=min(samples, task.recipe.train.batch.per_device),
        steps=steps.total,
        seq_length=tokens / steps.units,
        flops_per_token=flops_per_token(task.skeleton, tokens / len(steps.table)),
    )
    telemetry.configure(config)


def _train(job: CheckpointJob, reader: ProgressReader) -> None:
    task, history = reader.task, reader.progress.history
    task.prepare(job.parent, history.seconds)
    command = task.command(task.write_config(task.work))
    variables = _variables(task, job.pins.threads) | task.variables() | SILENT
    clean_up: list[str] = []
    if task.place.image:
        command, clean_up = in_container(command, task, variables), removal(task)
        subprocess.run(clean_up, capture_output=True)  # One may be left from a power cut.
    rewards = load_rewards(job.invocation.file)

    def read(line: str) -> None:
        if line.startswith(QUESTION):
            question = task.work / line.removeprefix(QUESTION).strip()
            _score_replies(question, rewards, history.step, task.total)
        reader.read(line)

    reader.reporter.log(f"Starting {task.name} from {task.place}.")
    ending = run_program(command, task.work, task.place.environment() | variables, read, clean_up)
    may_end = history.step == task.total or (history.step and job.recipe.train.max_runtime_seconds)
    if ending.status or not may_end or not task.snapshot_folder(history.step).exists():
        raise _failure(ending, reader)
    reader.finish()


def _score_replies(question: Path, rewards: list[RewardFunction], step: int, total: int) -> None:
    """Answers `inside/rewards.py`, which waits for the file."""
    asked = json.loads(question.read_bytes())
    state = SimpleNamespace(global_step=step, max_steps=total)
    # TRL gives these to a reward, for tables that xtrain does not keep.
    loggers = dict.fromkeys(("log_extra", "log_metric"), lambda *_, **__: None)
    scores = rewards[asked["reward"]](**asked["columns"], trainer_state=state, **loggers)
    write_atomically(question.with_suffix(".answer"), json.dumps(scores))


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


def _failure(ending: Ending, reader: ProgressReader) -> StageError:
    task, name, said = reader.task, reader.task.name, ending.last_lines
    saved = reader.saved_step if task.resumes else 0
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
        f"{name} ended with status {ending.status} after step {reader.progress.history.step} of "
        f"{task.total}. Its folder is {task.work}, and its output ends:\n{said}"
    )
