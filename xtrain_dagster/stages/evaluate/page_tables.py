"""A table that report.html and the asset's Markdown page both show."""

from collections.abc import Sequence
from dataclasses import dataclass

from xtrain_dagster.base import markdown
from xtrain_dagster.stages.evaluate.report import Comparison

TEXT_SHOWN = 150


@dataclass(frozen=True)
class Cell:
    """A cell that holds more than a text."""

    text: str
    note: str = ""
    refused: bool = False
    bar: Comparison | None = None
    """In HTML its interval is drawn too."""

    def __str__(self) -> str:
        # Apart, so that a long text does not push the note out of a Markdown cell.
        text = self.text if len(self.text) <= TEXT_SHOWN else self.text[:TEXT_SHOWN] + "…"
        return f"{text} ({self.note})" if self.note else self.text


@dataclass(frozen=True)
class PageTable:
    title: str
    columns: dict[str, str]
    """Each heading, with the CSS class of its column."""
    rows: Sequence[Sequence[object]]
    notes: Sequence[str] = ()
    """Sentences that follow it."""

    def as_markdown(self) -> str:
        parts = [markdown.escape(self.title), markdown.table(list(self.columns), self.rows)]
        return "\n\n".join([*parts, *(markdown.escape(note, 600) for note in self.notes)])
