"""How ranks speak to the stage's worker: a file each, on the volume that all nodes share."""

import json
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

PROGRESS_EVERY_SECONDS = 0.2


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
    folder: Path
    offsets: dict[Path, int] = field(default_factory=dict)

    def new_messages(self) -> Iterator[dict[str, Any]]:
        for path in sorted(self.folder.glob("*.jsonl")):
            with path.open("rb") as file:
                file.seek(self.offsets.get(path, 0))
                while (line := file.readline()).endswith(b"\n"):
                    self.offsets[path] = file.tell()
                    with suppress(ValueError):  # A full disk may have cut it short.
                        yield json.loads(line)
