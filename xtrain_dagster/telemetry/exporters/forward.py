"""An exporter's process: follows the journal until the job ends or dies, and forwards it."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import BinaryIO

from xtrain_dagster.base.processes import signal_group
from xtrain_dagster.base.table import Table
from xtrain_dagster.telemetry.exporters.sink import ExportSettings, Sink
from xtrain_dagster.telemetry.journal import Line, parse
from xtrain_dagster.telemetry.redaction import describe
from xtrain_dagster.telemetry.trace import APPLICATION

SINKS: Table[Callable[..., Sink]] = Table(
    __package__,
    {
        "otlp": "otlp:OtlpSink",
        "tensorboard": "tensorboard:TensorBoardSink",
        "mlflow": "mlflow:MlflowSink",
        "wandb": "wandb:WandbSink",
    },
)
_BATCH_LINES = 500
_POLL_SECONDS = 1
_RETRY_SECONDS = 5


def forward(settings: ExportSettings, journal: BinaryIO, ended: threading.Event, out: int) -> None:
    """A batch that fails is dropped, so that one bad batch cannot hold up those after it."""
    sink, succeeded = None, False
    while sink is None:
        with _first_failure_to(out):
            sink = SINKS[settings.exporter.kind](settings.exporter, settings)
        if sink is None and ended.wait(_RETRY_SECONDS):
            return
    for lines in _batches(journal, settings.job, ended):
        last = lines[-1]
        if (last.kind, last.name) == ("span_stop", APPLICATION):
            succeeded = "error" not in last.attributes
        with _first_failure_to(out):
            sink.send(lines)
    with _first_failure_to(out):
        sink.close(succeeded)


@contextmanager
def _first_failure_to(out: int) -> Iterator[None]:
    """Suppresses an error, and writes it to the file `out` if that is still empty."""
    try:
        yield
    except Exception as error:
        if not os.fstat(out).st_size:
            os.write(out, f"{describe(error)}\n".encode(errors="replace"))


def _batches(journal: BinaryIO, job: str, ended: threading.Event) -> Iterator[list[Line]]:
    while True:
        last_look = ended.is_set()
        lines: list[Line] = []
        while len(lines) < _BATCH_LINES and (text := journal.readline()):
            if not text.endswith(b"\n"):
                journal.seek(-len(text), os.SEEK_CUR)
                break
            if (line := parse(text)) and line.job == job:
                lines.append(line)
        if lines:
            yield lines
        if len(lines) < _BATCH_LINES:
            if last_look:
                return
            ended.wait(_POLL_SECONDS)


def _watch_the_trainer(ended: threading.Event, flush_seconds: float) -> None:
    os.read(0, 1)
    ended.set()
    # A trainer that waits stops this process first. After one that died, nobody else will.
    time.sleep(flush_seconds + 2)
    signal_group(os.getpid(), signal.SIGKILL)


def main() -> None:
    settings, journal = ExportSettings.model_validate_json(sys.argv[1]), int(sys.argv[2])
    # Standard output is for failures alone: what the libraries print goes where errors go.
    out = os.dup(1)
    os.dup2(2, 1)
    ended = threading.Event()
    watch = (ended, settings.flush_seconds)
    threading.Thread(target=_watch_the_trainer, args=watch, daemon=True).start()
    with open(journal, "rb") as file:
        forward(settings, file, ended, out)


if __name__ == "__main__":
    main()
