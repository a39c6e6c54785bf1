"""What a worker or a rank tells its parent as it builds: logs, progress, and how it ended."""

import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from xtrain_dagster.base.errors import XtrainError, as_expected, error_for, is_disk_full
from xtrain_dagster.core.stage import Reporter
from xtrain_dagster.store.entry import Output

PROGRESS_EVERY_SECONDS = 0.5

Json = dict[str, Any]


@dataclass(frozen=True)
class BuildFailure:
    text: str
    exit_code: int
    transient: bool
    retry_after: float
    expected: bool
    """False for a bug, whose traceback is in the log."""
    at: float
    rows: Sequence[str] = ()

    def as_error(self, more: str = "") -> XtrainError:
        error = error_for(
            self.exit_code, self.text + more, transient=self.transient, retry_after=self.retry_after
        )
        error.rows = (*self.rows,)
        return error


@dataclass
class MessageWriter:
    """The Reporter of a child process."""

    send: Callable[[Json], None]
    next_progress: float = 0.0

    def log(self, message: str) -> None:
        self.send({"log": message})

    def progress(self, done: int, total: int | None, note: str = "") -> None:
        if done == total or time.monotonic() >= self.next_progress:
            self.next_progress = time.monotonic() + PROGRESS_EVERY_SECONDS
            self.send({"progress": [done, total, note]})

    def finished(self, output: Output) -> None:
        self.send({"output": output.model_dump_json()})

    def failed(self, error: Exception, where: str = "") -> None:
        """`where` stands before the message of a bug."""
        failure = as_expected(error)
        expected = failure is error or is_disk_full(error)
        report = BuildFailure(
            text=str(failure) if expected else f"{where}{failure}",
            exit_code=failure.exit_code,
            transient=failure.transient,
            retry_after=failure.retry_after,
            expected=expected,
            at=time.time(),
            rows=failure.rows,
        )
        self.send({"error": asdict(report)})


@dataclass
class MessageReader:
    """Passes logs and progress on to the reporter, and keeps the result and the failures."""

    reporter: Reporter
    output: Output | None = None
    failures: list[BuildFailure] = field(default_factory=list)

    def take(self, message: Json) -> None:
        match message:
            case {"log": text}:
                self.reporter.log(text)
            case {"progress": [done, total, note]}:
                self.reporter.progress(done, total, note)
            case {"output": output}:
                self.output = Output.model_validate_json(output)
            case {"error": report}:
                self.failures.append(BuildFailure(**report))
