"""A program's process: its output goes to the worker's log, and a stop is passed on to it."""

import io
import re
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xtrain_dagster.base.processes import WatchedProcess, on_stop_signals
from xtrain_dagster.stages.train.backends.inside.orders import MARK, QUESTION

LINES_SHOWN = 8
TORCHRUN_REPORT = re.compile(r"torch/distributed/elastic/.*(closing signal|failed \(exitcode)")
"""From here on a launcher describes the failure at length, and not its cause."""


@dataclass(frozen=True)
class Ending:
    status: int
    was_stopped: bool
    last_lines: str


def run_program(
    command: list[str],
    folder: Path,
    env: dict[str, str],
    on_line: Callable[[str], None],
    clean_up: Sequence[str] = (),
) -> Ending:
    """`clean_up` is a command to run afterwards, even if this process has been killed.

    Killing the worker's group is not enough: torchrun gives each rank a session of its own, and a
    container belongs to Docker. Either would keep a card whose lease has ended.
    """
    last: deque[str] = deque(maxlen=LINES_SHOWN)
    before_report, stopped = None, threading.Event()

    def pass_on_stop(*_: object) -> None:
        stopped.set()
        process.terminate()

    output: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    process = WatchedProcess(command, env, scope="tree", clean_up=clean_up, cwd=folder, **output)
    assert process.stdout is not None
    lines = io.TextIOWrapper(process.stdout, encoding="utf-8", errors="replace")
    with process, on_stop_signals(pass_on_stop):
        for line in lines:
            if line.strip() and not line.startswith((MARK, QUESTION)):
                print(line, end="", file=sys.stderr, flush=True)
                if before_report is None and TORCHRUN_REPORT.search(line):
                    before_report = "\n".join(last)
                last.append(line.rstrip()[:300])
            on_line(line)
        return Ending(process.wait(), stopped.is_set(), before_report or "\n".join(last))
