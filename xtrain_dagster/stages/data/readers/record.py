"""What a reader is told, and what it yields."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from xtrain_dagster.stages.data.values import column_name

Records = Iterator[tuple[int, Any]]
"""Each record's line, and its fields: an object, a list, JSON text to parse, or a BadRowError."""
VALIDATION = ("validation", "valid", "val", "dev")


@dataclass(frozen=True)
class Written:
    """A row with all that its file holds of it."""

    values: dict[str, Any]
    record: Any
    """What training would get."""
    schema: Any = None
    """Arrow's, where the file has one."""


@dataclass(frozen=True)
class Hints:
    split: str = "train"
    columns: tuple[str, ...] = ()
    """The file's own names that the recipe mentions. They help to find a header."""
    whole_documents: bool = False
    keeps_all: bool = False
    """For rows that are written out again: tables give each as a `Written`, blank ones too."""
    leave_out: Callable[[str], None] = lambda part: None
    """Hears of each part of the file that gives no record, such as a hidden sheet."""
    read_as: Callable[[str], None] = lambda suffix: None
    """Hears the file's type, which its name may not tell."""
    header_is: Callable[[list[str]], None] = lambda names: None
    """Hears a table's columns, which it has even without rows."""

    @property
    def by_position(self) -> bool:
        return bool(self.columns) and all(name.isdecimal() for name in self.columns)


def split_names(hints: Hints) -> tuple[str, ...]:
    """What a file may call the split that is wanted."""
    split = column_name(hints.split)
    return VALIDATION if split in VALIDATION else (split,)
