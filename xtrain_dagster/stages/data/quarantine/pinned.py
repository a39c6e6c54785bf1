"""What is set aside, as it stood when the run began."""

from pathlib import Path
from typing import Any

from pydantic import JsonValue

from xtrain_dagster.base.record import Record
from xtrain_dagster.stages.data.quarantine.record import LeftOut

ROWS_PIN = "the quarantine"
FILES_PIN = "the files in quarantine"


class HeldRows(Record):
    id: str
    file: str
    """Where they were found."""
    earlier: Path | None = None
    """The stored `source_rows` with the versions that they have overwritten."""


class QuarantinePins(Record):
    folder: Path | None = None
    entries: tuple[HeldRows, ...] = ()
    """Those with rows, oldest first. Only reading tells which files have them."""
    unread: tuple[LeftOut, ...] = ()
    """The files that were taken off their source's listing."""
    listings: dict[str, dict[str, Any]] = {}
    """Those listings as they were, by the source's field."""
    unsampled: frozenset[str] = frozenset()
    """The sources that are parsed whole, so that the rows that are out push none from a sample."""
    recorded: tuple[LeftOut, ...] = ()
    """For a rerun, in the place of `entries`: the lines that the receipt names."""

    def content(self) -> dict[str, JsonValue]:
        content: dict[str, JsonValue] = {}
        if self.entries:
            earlier = [each.earlier.name for each in self.entries if each.earlier]
            content[ROWS_PIN] = [*(each.id for each in self.entries), *earlier]
        if self.unread:
            content[FILES_PIN] = [each.digest for each in self.unread]
        return content
