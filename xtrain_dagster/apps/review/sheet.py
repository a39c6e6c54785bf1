"""A review's sheet: its columns as they are written, and its rows as they come back."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from xtrain_dagster.apps.review.cells import RIGHT, WRONG, change_of, labels_for
from xtrain_dagster.apps.review.context import ReviewContext
from xtrain_dagster.apps.review.item import Carried, ReviewItem
from xtrain_dagster.apps.review.table import CARRIED, CellError, ReturnedFile, TableRow
from xtrain_dagster.apps.review.verdicts import Verdict, is_touched, untouched, verdict_of
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.pipeline.predict.notes import CORRECTION, MARK
from xtrain_dagster.pipeline.predict.saved_cells import (
    ERROR,
    Cell,
    change_in,
    imprint_of,
    tidied,
    value_of,
)
from xtrain_dagster.pipeline.predict.writers.rows import Column, OutputRow, Rows
from xtrain_dagster.stages.data.readers.escapes import is_formula
from xtrain_dagster.stages.data.values import column_name
from xtrain_dagster.stages.data.wording import normalise

TEXT, ANSWER, LIKELIER = "text", "answer", "likelier_label"
WHY, CONFIDENCE, PLACE = "why_it_is_here", "confidence", "found_in"
COLUMNS = (TEXT, ANSWER, WHY, LIKELIER, CORRECTION, MARK, CONFIDENCE, PLACE, CARRIED)
OTHER_TEXT = "its text differs as saving may change it. The verdict is on the text as it was."
AS_TEXT = "@"
"""In such a cell, Excel keeps 007 and 1-2 as they are typed."""


@dataclass(frozen=True)
class Candidate:
    item: ReviewItem
    why: str
    place: str
    confidence: float | None = None


def sheet_rows(candidates: Sequence[Candidate], context: ReviewContext) -> Rows:
    labels = context.labels
    width = min(max(map(len, labels)) + 4, 40) if labels else 60
    label = Column(max(width, 16), number_format=AS_TEXT, choices=labels)
    layout = {
        TEXT: Column(70),
        ANSWER: label,
        WHY: Column(28),
        LIKELIER: Column(label.width),
        CORRECTION: label,
        MARK: Column(18, choices=(RIGHT, WRONG)),
        CONFIDENCE: Column(14, number_format="0%"),
        PLACE: Column(24),
        CARRIED: Column(13, wraps=False),
    }
    if not labels:
        del layout[LIKELIER], layout[CONFIDENCE]
    titles = {name: name.replace("_", " ") for name in layout}
    rows = []
    for each in candidates:
        item = each.item
        carried = Carried(recipe=context.file.name, item=item).as_cell()
        cells = (item.text, item.answer_text, each.why, item.likelier, None, None)
        named = dict(zip(COLUMNS, (*cells, each.confidence, each.place, carried), strict=True))
        rows.append(OutputRow({title: named[name] for name, title in titles.items()}))
    columns = {titles[name]: column for name, column in layout.items()}
    return Rows([*columns], lambda: iter(rows), "review", columns)


def sheet_verdicts(file: ReturnedFile, context: ReviewContext) -> Iterator[Verdict]:
    rows = [(row, _carried(row, file, context)) for row in file]
    texts = {tidied(item.text) for _, item in rows if item}
    for row, item in rows:
        for name in row.values:
            if column_name(name) not in COLUMNS and row.is_filled(column_name(name)):
                file.leave_out(f"the column {name!r}")
        with file.at(row.line):
            if item is None:
                _refuse_unknown(row, file)
            else:
                yield _verdict(row, item, texts, file, context)


def _carried(row: TableRow, file: ReturnedFile, context: ReviewContext) -> ReviewItem | None:
    try:
        carried = Carried.from_cell(row.cell(CARRIED).text, f"{file.path}:{row.line}")
    except ValueError:
        return None
    if carried.recipe != context.file.name:
        raise UsageError(
            f"{file.path}:{row.line} is from a review of {carried.recipe}, and not of "
            f"{context.file.name}. Run: xtrain review {carried.recipe} --read {file.path}"
        )
    return carried.item


def _refuse_unknown(row: TableRow, file: ReturnedFile) -> None:
    """A line that holds a person's note or a total is none of the review's."""
    if row.is_filled(CARRIED):
        raise CellError("Its review id is damaged. Copy the row anew, or delete it.")
    if row.is_filled(CORRECTION, MARK) or (row.is_filled(TEXT) and row.is_filled(ANSWER)):
        raise CellError("It has no review id. Delete it: a new row belongs in the data.")
    file.leave_out(f"line {row.line}")


def _verdict(
    row: TableRow, item: ReviewItem, texts: set[str], file: ReturnedFile, context: ReviewContext
) -> Verdict:
    cell, labels = row.cell(ANSWER), context.labels
    known = [*{*labels, item.answer_text.strip()}] if labels else []
    was = [imprint_of(item.answer_text)]
    change = change_of(cell, was, known) if ANSWER in row.named else "same"
    meant = labels_for(row.cell(LIKELIER), labels) if row.is_filled(LIKELIER) else []
    if meant and item.likelier not in meant and not row.is_filled(CORRECTION):
        raise CellError(f"The likelier label was changed. Put the right one under {CORRECTION}.")
    if not is_touched(row, cell, change, file):
        return untouched(row, item)
    text = row.cell(TEXT)
    if TEXT in row.named and change_in(text, imprint_of(item.text)) not in ("same", "saved"):
        if tidied(text.text) in texts or not _may_be(text, tidied(item.text)):
            raise CellError(
                f"Its text is not that of its review id, which begins {item.text[:40]!r}. Undo the "
                "change to the text or, if only some columns were sorted, the sorting."
            )
        file.remark(row.line, OTHER_TEXT)
    return verdict_of(row, item, cell if change == "edited" else None)


def _may_be(cell: Cell, text: str) -> bool:
    """Whether saving alone could have made the cell from that text."""
    now = tidied(cell.text)
    if re.findall(r"\w+", normalise(now)) == re.findall(r"\w+", normalise(text)):
        return True
    if ERROR.fullmatch(now) or (cell.may_be_converted and value_of(now)):
        return is_formula(text) or value_of(text) is not None
    if not cell.may_lack_characters and "??" not in now:
        return False
    # Each character that an encoding lacks is lost, or gives way to a letter or two.
    old, new = (re.sub("[^0-9a-z]", "", each.lower()) for each in (text, now))
    lost, rest = len(text) - len(text.encode("ascii", "ignore")), iter(new)
    return len(new) - len(old) <= 2 * lost and all(letter in rest for letter in old)
