"""What a reader is told, and what it yields."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from xtrain_dagster.stages.data.columns import CONTEXT, MESSAGES, PROMPT
from xtrain_dagster.stages.data.values import column_name

Records = Iterator[tuple[int, Any]]
"""Each record's line, and its fields: an object, a list, JSON text to parse, or a BadRowError."""
VALIDATION = ("validation", "valid", "val", "dev")
QUESTION = frozenset({*PROMPT, *CONTEXT, *MESSAGES, "text"})


@dataclass(frozen=True)
class Written:
    """A row with all that its file holds of it."""

    values: dict[str, Any]
    record: Any
    """What training would get."""
    schema: Any = None
    """Arrow's, where the file has one."""


@dataclass(frozen=True)
class Passage:
    """The record of a document that a teacher is to write questions on."""

    text: str
    title: str | None
    """The document's, if it opens with one."""


@dataclass(frozen=True)
class Hints:
    split: str = "train"
    columns: tuple[str, ...] = ()
    """The file's own names that the recipe mentions. They help to find a header."""
    whole_documents: bool = False
    keeps_all: bool = False
    """For rows that are written out again: tables give each as a `Written`, blank ones too.

    Such rows need have no answer, so the question's column alone tells what a file is.
    """
    keeps_escapes: bool = False
    """A file of predictions keeps its apostrophes and its columns of further parts."""
    may_lack_answers: bool = False
    """Rows need have no answer, and are otherwise read as for training."""
    part: str | None = None
    """A sheet or split that the file must have. It takes the place of `split`."""
    one_line_rows: bool = False
    """Blank lines in plain text make paragraphs only of wrapped prose."""
    passages: bool = False
    """A file that is no table gives each `Passage`, with its number in the place of a line."""
    leave_out: Callable[[str], None] = lambda part: None
    """Hears of each part of the file that gives no record, such as a hidden sheet."""
    read_as: Callable[[str], None] = lambda suffix: None
    """Hears the file's type, which its name may not tell."""
    header_is: Callable[[list[str]], None] = lambda names: None
    """Hears a table's columns, which it has even without rows."""

    @property
    def of_prompts(self) -> bool:
        return self.keeps_all or self.may_lack_answers

    @property
    def by_position(self) -> bool:
        return bool(self.columns) and all(name.isdecimal() for name in self.columns)

    @property
    def own_names(self) -> frozenset[str]:
        return frozenset(column_name(name) for name in self.columns if not name.isdecimal())


def split_names(hints: Hints) -> tuple[str, ...]:
    """What a file may call the split that is wanted."""
    if hints.part is not None:
        return (column_name(hints.part),)
    split = column_name(hints.split)
    return VALIDATION if split in VALIDATION else (split,)
