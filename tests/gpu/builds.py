"""Stage functions for the tests on cards. Workers import them by name."""

import os
import signal
import time

import torch

from xtrain_dagster.stages.train import checkpoint
from xtrain_dagster.stages.train.loop import Loop
from xtrain_dagster.stages.train.ranks.torchrun import run_ranks
from xtrain_dagster.store.entry import Output

BUSY_BYTES = 1 << 28


def look(job, reporter):
    """What torch sees, after keeping the first card busy for long enough to be sampled."""
    held = torch.ones(BUSY_BYTES // 4, device="cuda").view(8192, -1)
    until = time.monotonic() + 12
    while time.monotonic() < until:
        (held @ held).sum().item()
    seen = [*map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))]
    archs = [c.gcnArchName if torch.version.hip else f"sm_{c.major}{c.minor}" for c in seen]
    metrics = {
        "archs": [arch.partition(":")[0] for arch in archs],
        "bytes": seen[0].total_memory,
        "compiles_for": os.environ.get("PYTORCH_ROCM_ARCH"),
    }
    return Output(identity="", metrics=metrics)


def stopping(job, reporter):
    step = Loop._step

    def stopped(loop):
        step(loop)
        if loop.history.step == 2:
            signal.raise_signal(signal.SIGTERM)

    Loop._step = stopped
    return checkpoint.build(job, reporter)


def losing_a_rank(job, reporter):
    return run_ranks("tests.stages.train.ranks.runs:losing_a_rank", job, reporter)
