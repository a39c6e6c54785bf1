"""Jobs whose rows do not divide evenly among ranks, and builds with a fault in one rank."""

import os
import signal
import time
import uuid
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from tests.stages.train.rig import checkpoint_job, stored, token_rows
from xtrain_dagster.stages.train import checkpoint, devices
from xtrain_dagster.stages.train.loop import Loop
from xtrain_dagster.stages.train.plan import PLAN, Plan

BUILD = "xtrain_dagster.stages.train.checkpoint:build_rank"
KIND = "train.method.kind"
FSDP = {"train.fsdp.enabled": True}
# Plain SGD shows a gradient of the wrong size, which Adam would hide.
STEPS = {
    "train.batch.global_size": 5,
    "train.schedule.epochs": 1,
    "train.optimizer.name": "sgd",
    "train.optimizer.lr": 0.05,
}
ADAM = {"train.optimizer.name": "adamw_torch_fused", "train.optimizer.lr": 0.002}
SAMPLING = {
    "train.method.rewards": [{"name": "regex", "pattern": "[a-z]{3}"}],
    "train.method.max_completion_tokens": 3,
    "train.batch.global_size": 20,
}
METHODS = {
    "full": {KIND: "full"},
    "lora": {"train.method.r": 4},
    "qlora": {KIND: "qlora"},
    "dora": {KIND: "dora"},
    "cpt": {KIND: "cpt"},
    "dpo": {KIND: "dpo", "train.method.adapter.r": 4},
    "orpo": {KIND: "orpo"},
    "kto": {KIND: "kto", "train.batch.per_device": 2},
    "grpo": {KIND: "grpo"} | SAMPLING,
    "gspo": {KIND: "gspo", "train.method.adapter.r": 4} | SAMPLING,
}


def job_for(bench, changes, count=1, device=None, dtype="float32", key=None):
    """Steps of 5, 5 and 1 rows, in micro-batches of about one row, and 3 rows to validate."""
    kind = changes.get(KIND, "lora")
    rows, validation = token_rows(bench.model, kind, 11), token_rows(bench.model, kind, 3, seed=1)
    folder = bench.folder / uuid.uuid4().hex
    Plan(
        suggested_micro_batch_size=1,
        probe_timings=(),
        dtype=dtype,
        micro_batch_tokens=24,
        gradient_checkpointing=False,
        kernels="eager",
        tokens_per_second=1,
    ).write(folder / PLAN)
    job = checkpoint_job(bench, STEPS | changes, rows, validation, SimpleNamespace(path=folder))
    device = (device or job.invocation.device).model_copy(update={"count": count})
    return replace(job, invocation=replace(job.invocation, device=device), key=key or job.key)


def build(job, transcript):
    return stored(job, checkpoint.build(job, transcript))


def assert_alike(run, alone, tolerance=1e-4):
    assert (run.history.step, run.history.tokens) == (alone.history.step, alone.history.tokens)
    for name in ("curve", "validations"):
        for ours, theirs in zip(*(getattr(r.history, name) for r in (run, alone)), strict=True):
            # Which of two equal rewards is ahead, at the first step, is decided by rounding.
            ours, theirs = ({k: v for k, v in p.items() if k != "accuracy"} for p in (ours, theirs))
            assert ours == pytest.approx(theirs, rel=tolerance, abs=tolerance / 10)
    assert max(alone.curve("grad_norm")) > 1e-3
    torch.testing.assert_close(run.weights, alone.weights, rtol=tolerance, atol=tolerance)


def _with_signal(number, job, reporter, group):
    """The last rank gets it as the third step begins."""
    step = Loop._step

    def signalled(loop):
        if loop.history.step == 2 and group.rank == group.size - 1:
            os.kill(os.getpid(), number)
        step(loop)

    Loop._step = signalled
    return checkpoint.build_rank(job, reporter, group)


def losing_a_rank(*arguments):
    return _with_signal(signal.SIGKILL, *arguments)


def stopping_one_rank(*arguments):
    return _with_signal(signal.SIGTERM, *arguments)


def killed_at_export(*arguments):
    checkpoint.finish = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    return checkpoint.build_rank(*arguments)


def as_on_an_older_torch(*arguments):
    devices.version = lambda _: "2.10.0+rocm7.2"
    return checkpoint.build_rank(*arguments)


def lingering(job, reporter, group):
    """Its steps are slow, so that a test can act in the middle of the run."""
    step = Loop._step

    def slow(loop):
        step(loop)
        (job.out.parent / f"stepped-{os.getpid()}").touch()
        time.sleep(1)

    Loop._step = slow
    return checkpoint.build_rank(job, reporter, group)
