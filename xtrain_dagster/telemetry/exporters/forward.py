"""An exporter's process: follows the journal until the job ends or dies, and forwards it."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import BinaryIO

from xtrain_dagster.base.table import Table
from xtrain_dagster.telemetry.exporters.settings import ExportSettings, Sink
from xtrain_dagster.telemetry.journal import Line, parse
from xtrain_dagster.telemetry.redaction import describe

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


def forward(
    order: ExportSettings,
    journal: BinaryIO,
    ended: threading.Event,
    complain: Callable[[Exception], None],
) -> None:
    """A batch that fails is dropped, so that one bad batch cannot hold up those after it."""
    sink = _connect(order, ended, complain)
    if sink is None:
        return
    succeeded = False
    for lines in _batches(journal, order.job, ended):
        last = lines[-1]
        if (last.kind, last.name) == ("span_stop", "application"):
            succeeded = "error" not in last.attributes
        try:
            sink.send(lines)
        except Exception as error:
            complain(error)
    try:
        sink.close(succeeded)
    except Exception as error:
        complain(error)


def _connect(
    order: ExportSettings, ended: threading.Event, complain: Callable[[Exception], None]
) -> Sink | None:
    while True:
        try:
            return SINKS[order.exporter.kind](order.exporter, order)
        except Exception as error:
            complain(error)
            if ended.wait(_RETRY_SECONDS):
                return None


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
    if os.getpgrp() == os.getpid():
        os.killpg(os.getpid(), signal.SIGKILL)


def main() -> None:
    order, journal = ExportSettings.model_validate_json(sys.argv[1]), int(sys.argv[2])
    # Standard output is for complaints alone: what the libraries print goes where errors go.
    complaints = os.dup(1)
    os.dup2(2, 1)

    def complain(error: Exception) -> None:
        if not os.fstat(complaints).st_size:
            os.write(complaints, f"{describe(error)}\n".encode(errors="replace"))

    ended = threading.Event()
    watch = (ended, order.flush_seconds)
    threading.Thread(target=_watch_the_trainer, args=watch, daemon=True).start()
    with open(journal, "rb") as file:
        forward(order, file, ended, complain)


if __name__ == "__main__":
    main()
