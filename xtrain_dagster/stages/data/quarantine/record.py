"""What a recipe has set aside. Of the rows it holds only hashes."""

from collections.abc import Collection, Iterable
from datetime import datetime
from pathlib import Path
from typing import Literal

from pydantic import Field

from xtrain_dagster.base.home import Home
from xtrain_dagster.base.record import Record, Stored
from xtrain_dagster.store.entry import Unlisted

QUARANTINED = "quarantined"
"""The `reason` of a row that is set aside."""

Cause = Literal["finding", "refused", "invalid", "unreadable", "empty"]
WHOLE_FILES: tuple[Cause, ...] = ("unreadable", "empty")
BYTES_A_ROW = 16
"""In an entry's file of hashes."""


class SetAside(Record):
    """A file that gives no rows, or the new rows of a file."""

    id: str
    """A hash of that content, and of `settings`."""
    cause: Cause
    text: str
    """Why. Erasure looks through a field of this name."""
    source: str
    file: str
    """Where it was found, as `source_rows` names files."""
    digest: str
    rows: int
    since: datetime
    settings: str
    """A hash of how the recipe read and checked its data. Under others it is looked at afresh."""
    live: int | None
    """The release that it was compared with."""
    accepted: bool = False
    earlier: str | None = None
    """The key of that release's `source_rows`, if it has versions that these rows overwrote."""


class LeftOut(Record):
    """What one entry takes out of one of today's files. A receipt holds it."""

    entry: str
    source: str
    file: Unlisted[str] = ""
    digest: str
    rows: int = 0
    lines: tuple[str, ...] = ()
    """Spans such as `2-9`. None for a file that is not read at all."""
    restored: int = Field(default=0, exclude_if=lambda rows: not rows)
    """The earlier versions that were taken from the store in their place."""

    @property
    def spans(self) -> list[tuple[int, ...]]:
        return sorted(tuple(map(int, span.split("-"))) for span in self.lines)


class Quarantine(Stored):
    entries: tuple[SetAside, ...] = ()


def read_entries(home: Home, recipe: str) -> dict[str, SetAside]:
    try:
        return {each.id: each for each in Quarantine.read(_path(home, recipe)).entries}
    except (FileNotFoundError, ValueError):  # The next run finds the same faults again.
        return {}


def write_entries(home: Home, recipe: str, changed: Iterable[SetAside]) -> None:
    """With the recipe's lock held. The others stay as they are."""
    entries = read_entries(home, recipe) | {each.id: each for each in changed}
    Quarantine(entries=(*entries.values(),)).write(_path(home, recipe))


def forget_entries(home: Home, recipe: str, ids: Collection[str]) -> None:
    if not ids:
        return
    rest = (each for each in read_entries(home, recipe).values() if each.id not in ids)
    Quarantine(entries=(*rest,)).write(_path(home, recipe))
    for each in ids:
        (marks_folder(home, recipe) / each).unlink(missing_ok=True)
        told_note(home, recipe, each).unlink(missing_ok=True)


def has_marks(home: Home, recipe: str, entry: SetAside) -> bool:
    path = marks_folder(home, recipe) / entry.id
    return path.is_file() and path.stat().st_size == BYTES_A_ROW * entry.rows


def told_note(home: Home, recipe: str, entry: str) -> Path:
    """It exists once an alert has been sent, and until the entry's content has left the data."""
    return marks_folder(home, recipe) / f"{entry}.told"


def marks_folder(home: Home, recipe: str) -> Path:
    """It has a file for each entry with rows, which is written before the entry is."""
    return home.recipes / recipe / "quarantine"


def file_name(source: str, name: str) -> str:
    """As `source_rows` names it."""
    return name if source == "data" else f"{source}:{name}"


def _path(home: Home, recipe: str) -> Path:
    return home.recipes / recipe / "quarantine.json"
