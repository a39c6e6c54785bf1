"""A program's process: its output goes to the worker's log, and a stop is passed on to it."""

import re
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from xtrain_dagster.stages.train.backends.inside.orders import MARK, QUESTION

LINES_SHOWN = 8
TORCHRUN_REPORT = re.compile(r"torch/distributed/elastic/.*(closing signal|failed \(exitcode)")
"""From here on a launcher describes the failure at length, and not its cause."""
TETHER = str(Path(__file__).with_name("tether.py"))


@dataclass(frozen=True)
class Ending:
    status: int
    was_stopped: bool
    last_lines: str


def run_program(
    command: list[str],
    folder: Path,
    environment: dict[str, str],
    hear: Callable[[str], None],
    clean_up: Sequence[str] = (),
) -> Ending:
    """`clean_up` is a command to run afterwards, even if this process has been killed."""
    last: deque[str] = deque(maxlen=LINES_SHOWN)
    before_report = None
    with (
        subprocess.Popen(
            command,
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        ) as process,
        subprocess.Popen(
            [sys.executable, "-P", TETHER, str(process.pid), *clean_up],
            stdin=subprocess.PIPE,
            start_new_session=True,
        ),
        _passing_on_stops(process) as stopped,
    ):
        assert process.stdout is not None
        for line in process.stdout:
            if line.strip() and not line.startswith((MARK, QUESTION)):
                print(line, end="", file=sys.stderr, flush=True)
                if before_report is None and TORCHRUN_REPORT.search(line):
                    before_report = "\n".join(last)
                last.append(line.rstrip()[:300])
            hear(line)
        return Ending(process.wait(), stopped.is_set(), before_report or "\n".join(last))


@contextmanager
def _passing_on_stops(process: "subprocess.Popen[str]") -> Iterator[threading.Event]:
    stopped = threading.Event()

    def stop(*_: object) -> None:
        stopped.set()
        process.terminate()

    in_main = threading.current_thread() is threading.main_thread()
    before = {n: signal.signal(n, stop) for n in (signal.SIGTERM, signal.SIGINT) if in_main}
    try:
        yield stopped
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
