"""When a program saves its state, keeps its weights and stops."""

import re
import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from xtrain_dagster.stages.train.backends.inside.orders import Event, Orders

SAVE_AFTER_SECONDS = 30
SAVE_TIME_SHARE = 0.03
STOPPED = 128 + signal.SIGTERM


@dataclass(frozen=True)
class NextAction:
    snapshot: bool
    save: bool
    finish: bool


class Pace:
    """Make it as training begins: from then on, SIGTERM means to save after this step and exit."""

    def __init__(self, orders: Orders) -> None:
        self._orders, self._began = orders, time.monotonic()
        self._due, self._saving_since = self._began + SAVE_AFTER_SECONDS, self._began
        self._asked = self._stopping = False
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(self, "_asked", True))
        Event("ready").say()

    def after(self, step: int) -> NextAction:
        orders, now = self._orders, time.monotonic()
        is_late = orders.seconds_left is not None and now - self._began >= orders.seconds_left
        seen = [(self._asked, is_late, now >= self._due)]
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            torch.distributed.broadcast_object_list(seen)  # Ranks must all save, or none.
        self._stopping, is_late, is_due = seen[0]
        finish = is_late or step == len(orders.batches)
        is_due = step % orders.save_steps == 0 if orders.save_steps else is_due
        save = (is_due or self._stopping) and not finish
        return NextAction(snapshot=finish or step in orders.snapshots, save=save, finish=finish)

    def stepped(self, step: int, figures: dict[str, float]) -> None:
        Event("step", step, figures, _peak_memory()).say()

    def saving(self, step: int) -> None:
        self._saving_since = time.monotonic()
        Event("saving", step).say()

    def saved(self, step: int) -> None:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            torch.distributed.barrier()
        Event("saved", step).say()
        if self._stopping:
            sys.exit(STOPPED)
        now = time.monotonic()
        self._due = now + max(SAVE_AFTER_SECONDS, (now - self._saving_since) / SAVE_TIME_SHARE)


def _peak_memory() -> int | None:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    status = Path("/proc/self/status")
    if status.exists() and (found := re.search(rb"VmHWM:\s*(\d+) kB", status.read_bytes())):
        return int(found[1]) * 1024
    return None
