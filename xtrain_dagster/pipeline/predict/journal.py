"""The answers so far, in a hidden file beside the output. Its lock is the output's too."""

import fcntl
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from xtrain_dagster.base.errors import TransientError, UsageError, is_disk_full
from xtrain_dagster.base.hashing import hash_text
from xtrain_dagster.base.record import Record


class Answer(NamedTuple):
    prediction: str | None = None
    confidence: float | None = None
    error: str | None = None
    is_untransformed: bool = False


class Begun(Record):
    """A journal's first line."""

    request: str
    """A hash of the rows and of all options."""
    release: int
    listed: str
    """Tells this release from another of that number, in a home that was made anew."""


class Journal:
    """Each line has its hash in front, so one that a kill or a power cut tore is left out."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file

    def begun(self) -> Begun | None:
        """None unless it holds answers."""
        with suppress(ValueError):
            (first, _), _ = islice(self._lines(), 2)
            return Begun.model_validate(first)
        return None

    def begin(self, begun: Begun) -> int:
        """Gives the rows that are answered already: none, unless it was begun alike."""
        rows = end = 0
        if self.begun() == begun:
            for number, (line, line_end) in enumerate(self._lines()):
                rows, end = rows + (len(line) if number else 0), line_end
        self.file.truncate(end)
        if not end:
            self._append(begun.model_dump())
        return rows

    def add(self, chunk: Sequence[Answer]) -> None:
        self._append(chunk)

    def answers(self) -> Iterator[Answer]:
        lines = self._lines()
        next(lines)
        return (Answer(*answer) for chunk, _ in lines for answer in chunk)

    def clear(self) -> None:
        self.file.truncate(0)

    def _lines(self) -> Iterator[tuple[Any, int]]:
        """Each whole one, and where it ends."""
        self.file.seek(0)
        for line in self.file:
            digest, _, text = line.decode(errors="replace").partition(" ")
            if digest != hash_text(text):
                return
            yield json.loads(text), self.file.tell()

    def _append(self, value: object) -> None:
        text = json.dumps(value) + "\n"
        self.file.write(f"{hash_text(text)} {text}".encode())
        self.file.flush()
        os.fsync(self.file.fileno())


@contextmanager
def journal_of(output: Path) -> Iterator[Journal]:
    """One that holds no answers in the end is removed."""
    path = output.with_name(f".{output.name}.journal")
    with _locked(path, output) as file:
        journal = Journal(file)
        try:
            yield journal
        finally:
            if not journal.begun():
                path.unlink(missing_ok=True)


def _locked(path: Path, output: Path) -> BinaryIO:
    while True:
        try:
            file = open(path, "a+b", opener=lambda name, flags: os.open(name, flags, 0o600))  # noqa: SIM115
        except OSError as error:
            if is_disk_full(error):
                raise
            raise UsageError(f"{output} cannot be written: {error.strerror}.") from None
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise TransientError(
                f"Another prediction is writing {output}. Wait for it, or choose another file."
            ) from None
        if os.fstat(file.fileno()).st_nlink:  # Or else its last holder has just removed it.
            return file
        file.close()
