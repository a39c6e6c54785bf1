"""The cells of a file that has been through a spreadsheet, and what is wrong with them."""

import codecs
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.numbers import first_few
from xtrain_dagster.pipeline.predict.inputs import Inputs
from xtrain_dagster.pipeline.predict.notes import CORRECTION, MARK
from xtrain_dagster.pipeline.predict.saved_cells import Cell
from xtrain_dagster.pipeline.predict.writers.layout import CHOICES
from xtrain_dagster.pipeline.predict.writers.rows import text_of
from xtrain_dagster.stages.data.readers.record import Hints
from xtrain_dagster.stages.data.readers.suffixes import COMPRESSED
from xtrain_dagster.stages.data.readers.written import Shown, further_parts, with_parts
from xtrain_dagster.stages.data.sources.pinned import SourceFile
from xtrain_dagster.stages.data.values import column_name
from xtrain_dagster.store.store import Store

CARRIED, PREDICTION = "review_id", "prediction"
"""The columns that tell a review's sheet and a file of predictions."""
PROBLEMS_SHOWN = 50
UNICODE_WITHIN = 16 << 20
SAVE_WHOLE = "Make the change in the file as xtrain wrote it, and save it as .xlsx"


class CellError(Exception):
    """Its text is whole sentences."""


@dataclass(frozen=True)
class TableRow:
    line: int
    values: dict[str, Any]
    """Under the names that the file gives them."""
    named: dict[str, Any]
    """Under the spellings by which columns are matched."""
    is_csv: bool
    may_lack_characters: bool

    def cell(self, name: str) -> Cell:
        value = self.named.get(name)
        is_converted = self.is_csv or isinstance(value, Shown) or not isinstance(value, str)
        text = value if isinstance(value, str) else text_of(value)
        return Cell(text, is_converted, self.may_lack_characters)

    def is_filled(self, *names: str) -> bool:
        return any(self.cell(name).text.strip() for name in names)

    def without(self, *names: str) -> "TableRow":
        return replace(self, named={n: value for n, value in self.named.items() if n not in names})


@dataclass
class ReturnedFile:
    """Each iteration reads the file again."""

    path: Path
    store: Store
    header: set[str] = field(default_factory=set)
    """These three are known once a row has been read."""
    suffix: str = ""
    unread: dict[str, None] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    lines: dict[str, list[int]] = field(default_factory=dict)
    """By what is to be said of them."""

    def __iter__(self) -> Iterator[TableRow]:
        try:
            (digest,), is_unicode = self.store.digests([self.path]), _is_unicode(self.path)
        except OSError as error:
            raise UsageError(f"Cannot read {self.path}: {error.strerror}.") from None
        hints = Hints(
            columns=(CARRIED, PREDICTION, CORRECTION, MARK),
            keeps_escapes=True,
            leave_out=self.leave_out,
            read_as=lambda suffix: setattr(self, "suffix", suffix),
            header_is=lambda names: self.header.update(map(column_name, names)),
        )
        file = SourceFile(name=self.path.name, location=str(self.path), digest=digest)
        for row in Inputs(str(self.path), (file,), hints, self.store):
            names = [*row.values]
            cells = with_parts([*row.values.values()], further_parts(names))
            values = {names[at]: cell for at, cell in cells.items()}
            named = {column_name(name): value for name, value in values.items()}
            self.header.update(named)
            may_lack = not is_unicode and self.is_csv
            found = TableRow(row.line, values, named, self.is_csv, may_lack)
            if found.is_filled(*named):
                yield found

    @property
    def is_csv(self) -> bool:
        return self.suffix in (".csv", ".tsv")

    def leave_out(self, part: str) -> None:
        if part != f"the sheet {CHOICES!r} (hidden)":
            self.unread[part] = None

    def remark(self, line: int, text: str) -> None:
        self.lines.setdefault(text, []).append(line)

    @contextmanager
    def at(self, line: int) -> Iterator[None]:
        """A CellError ends the work on this line alone, so that all bad lines are named at once."""
        try:
            yield
        except CellError as error:
            self.problems.append(f"{self.path.name}:{line}: {error}")

    def refuse_problems(self, outcome: str) -> None:
        if self.problems:
            listed = [f"{self.path} {outcome}.", *self.problems[:PROBLEMS_SHOWN]]
            if (more := len(self.problems) - PROBLEMS_SHOWN) > 0:
                listed.append(f"… and {more:,} more.")
            raise UsageError("\n".join(listed))

    def notices(self) -> list[str]:
        said = [f"Line {first_few([*map(str, at)])}: {text}" for text, at in self.lines.items()]
        return [*said, *([f"Not read: {first_few([*self.unread])}."] if self.unread else [])]


def _is_unicode(path: Path) -> bool:
    """Plain ASCII may be what Windows-1252 left of a text."""
    with path.open("rb") as file:
        head = file.read(UNICODE_WITHIN)
    if path.suffix.lower() in COMPRESSED or b"\0" in head[:512]:
        return True
    try:
        return not codecs.getincrementaldecoder("utf-8")().decode(head).isascii()
    except UnicodeError:
        return head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
