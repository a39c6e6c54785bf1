"""What is set aside, as it stood when the run began."""

from pathlib import Path

from pydantic import JsonValue

from xtrain_dagster.base.record import Record
from xtrain_dagster.stages.data.quarantine.record import LeftOut

ROWS_PIN = "the quarantine"
FILES_PIN = "the files in quarantine"


class QuarantinePins(Record):
    folder: Path | None = None
    entries: tuple[str, ...] = ()
    """The ids of those with rows, oldest first. Only reading tells which files have them."""
    unread: tuple[LeftOut, ...] = ()
    """The files that were taken off their source's listing."""
    recorded: tuple[LeftOut, ...] = ()
    """For a rerun, in the place of `entries`: the lines that the receipt names."""

    def content(self) -> dict[str, JsonValue]:
        content: dict[str, JsonValue] = {}
        if self.entries:
            content[ROWS_PIN] = list(self.entries)
        if self.unread:
            content[FILES_PIN] = [each.digest for each in self.unread]
        return content
