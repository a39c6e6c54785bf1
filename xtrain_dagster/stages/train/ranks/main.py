"""One rank, as torchrun starts it."""

import os
import pickle
import sys
import threading
import time
import traceback
from contextlib import suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, NoReturn

from xtrain_dagster.base.device import Device
from xtrain_dagster.core.messages import MessageWriter
from xtrain_dagster.core.stage import Silence
from xtrain_dagster.stages.train.environment import prepare_process
from xtrain_dagster.stages.train.ranks.torchrun import PATIENCE_SECONDS, append_message

if TYPE_CHECKING:
    from xtrain_dagster.stages.train.group import Group


def main(job_file: Path) -> NoReturn:
    # torchrun gives each rank a session of its own, which a signal to the worker does not reach.
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()
    rank, status = int(os.environ["RANK"]), 0
    writer = MessageWriter(partial(append_message, job_file.with_name(f"rank-{rank}.jsonl")))
    try:
        build, job = pickle.loads(job_file.read_bytes())
        prepare_process(job.invocation)
        group = _join(job.invocation.device)
        output = resolve_name(build)(job, writer if group.leads else Silence(), group)
        if group.leads:
            writer.finished(output)
    except Exception as error:
        status = 1
        with suppress(OSError):
            writer.failed(error, f"Rank {rank}: ")
            traceback.print_exc()
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)  # Closing the group in good order would wait for a rank that has gone.


def _join(device: Device) -> "Group":
    import torch
    import torch.distributed as dist

    from xtrain_dagster.stages.train.group import Group

    # Accelerate would see these, and have TRL's losses exchange tensors behind the loop's back.
    rank, size, local_rank, _ = (
        int(os.environ.pop(name))
        for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    )
    backend = "gloo"
    if device.torch_name == "cuda":
        torch.cuda.set_device(local_rank)
        os.environ["ACCELERATE_TORCH_DEVICE"] = f"cuda:{local_rank}"
        backend = "cpu:gloo,cuda:nccl"  # On ROCm, nccl is RCCL.
    patience = timedelta(seconds=PATIENCE_SECONDS)
    dist.init_process_group(backend, rank=rank, world_size=size, timeout=patience)
    return Group(rank, size, local_rank)


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(1)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
