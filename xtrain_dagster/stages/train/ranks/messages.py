"""Messages from ranks to the stage's worker: a file each, on the volume that all nodes share."""

import json
import re
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from xtrain_dagster.base.errors import TransientError, XtrainError, error_for
from xtrain_dagster.base.files import whole_lines
from xtrain_dagster.core.stage import Reporter

PROGRESS_EVERY_SECONDS = 0.2
LOST_PEER = re.compile(r"closed by peer|reset by peer|Broken pipe|remote process exited|Timed out")
"""The errors that a rank gets when another has ended."""


@dataclass
class RankWriter:
    """Also the Reporter of the first rank."""

    path: Path
    next_progress: float = 0.0

    def send(self, **message: object) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(message) + "\n")

    def log(self, message: str) -> None:
        self.send(log=message)

    def progress(self, done: int, total: int | None, note: str = "") -> None:
        if done == total or time.monotonic() >= self.next_progress:
            self.next_progress = time.monotonic() + PROGRESS_EVERY_SECONDS
            self.send(progress=[done, total, note])


@dataclass
class RankReader:
    """Passes logs and progress on to the reporter, and keeps the result and the errors."""

    folder: Path
    reporter: Reporter
    offsets: dict[Path, int] = field(default_factory=dict)
    output: str | None = None
    errors: list[dict[str, Any]] = field(default_factory=list)
    failed_at: float = float("inf")

    def read(self) -> None:
        for path in sorted(self.folder.glob("*.jsonl")):
            offset = self.offsets.get(path, 0)
            lines = whole_lines(path, offset)
            self.offsets[path] = offset + len(lines)
            for line in lines.splitlines():
                with suppress(json.JSONDecodeError):  # A full disk may have cut it short.
                    self._take(json.loads(line))

    def _take(self, message: dict[str, Any]) -> None:
        match message:
            case {"log": text}:
                self.reporter.log(text)
            case {"progress": [done, total, note]}:
                self.reporter.progress(done, total, note)
            case {"output": output}:
                self.output = output
            case {"error": _} | {"lost": _}:
                self.failed_at = min(self.failed_at, time.monotonic())
                if "error" in message:
                    self.errors.append(message)

    def failure(self, *, stopped: bool) -> XtrainError:
        """The first cause. The other ranks then fail only because they have lost that one."""
        causes = [e for e in self.errors if e["expected"] or not LOST_PEER.search(e["error"])]
        if cause := min(causes, key=lambda each: each["at"], default=None):
            return error_for(cause["exit_code"], cause["error"], transient=cause["transient"])
        if stopped:
            return TransientError("Training was stopped. Run again to continue from the last save.")
        return TransientError(
            "A rank was killed or lost, which most often means that the host's memory ran out or "
            "a node went away, so all were stopped. Run again to continue from the last save. "
            "The worker's log says which rank."
        )
