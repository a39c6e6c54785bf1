"""Building a stage inside its worker: keeping its cards leased, and metering them."""

import shutil
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path

from xtrain_dagster.base.record import Stored
from xtrain_dagster.base.usage import Usage
from xtrain_dagster.core.stage import AnyJob, Reporter, run_build
from xtrain_dagster.runtime import detection
from xtrain_dagster.runtime.leases import sharing_the_lease
from xtrain_dagster.runtime.metering import Meter, together
from xtrain_dagster.stages.train.ranks.torchrun import node_rank
from xtrain_dagster.store.entry import Output


class Spent(Stored):
    """By one node in one attempt. It is written at each sample, so a kill loses little of it."""

    usage: Usage


def run_leased(build: str, job: AnyJob, reporter: Reporter) -> Output:
    device, store = job.invocation.device, job.invocation.store
    with sharing_the_lease():
        cards = [] if device.kind == "cpu" else detection.cards()
        meter = Meter(device, time.monotonic)
        if cards or device.kind == "cpu":
            meter.start(cards)
        if meter.gauge is None:
            return run_build(build, job, reporter).model_copy(update={"usage": meter.usage()})
        folder = store.cache_folder("usage") / job.key
        if node_rank() == 0 and not store.state_folder(job.key).exists():
            shutil.rmtree(folder, ignore_errors=True)  # Nothing of an earlier attempt is used.
        own, ended = folder / f"{uuid.uuid4().hex}.json", threading.Event()
        sampler = threading.Thread(target=_keep_sampling, args=(meter, own, ended), daemon=True)
        sampler.start()
        try:
            output = run_build(build, job, reporter)
        finally:
            ended.set()
            sampler.join()
    parts = [meter.usage()]
    if node_rank() == 0:
        for path in set(folder.glob("*.json")) - {own}:
            with suppress(OSError, ValueError):
                parts.append(Spent.read(path).usage)
        if not store.state_folder(job.key).exists():  # Or a later attempt may go on from it.
            shutil.rmtree(folder, ignore_errors=True)
    return output.model_copy(update={"usage": together(parts)})


def _keep_sampling(meter: Meter, path: Path, ended: threading.Event) -> None:
    assert meter.gauge is not None
    is_last = False
    while not is_last:
        is_last = ended.wait(meter.gauge.every_seconds)
        meter.sample()
        with suppress(OSError):  # A full disk is the stage's to report.
            Spent(usage=meter.usage()).write(path)
