"""From a row that a person has touched to its feedback."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from xtrain_dagster.apps.review.cells import RIGHT, WRONG, correction_in, mark_in
from xtrain_dagster.apps.review.context import ReviewContext
from xtrain_dagster.apps.review.item import ReviewItem, turn_of
from xtrain_dagster.apps.review.table import CellError, ReturnedFile, TableRow
from xtrain_dagster.pipeline.corrections import CorrectionCheck, CorrectionError
from xtrain_dagster.pipeline.predict.notes import CORRECTION, MARK
from xtrain_dagster.pipeline.predict.saved_cells import Cell, Change, is_date, tidied
from xtrain_dagster.stages.data.row import Message
from xtrain_dagster.traffic.feedback import Feedback

Origin = Literal["review", "predictions"]
AS_SAVED = (
    "the answer differs only as saving changes a cell, so it counts as untouched. If the change "
    f"is meant, put it under {CORRECTION}."
)
MARKED_AS_SAVED = "the answer differs as saving changes a cell, so the mark is on it as it was."
UNCLEAR = (
    "Saving has changed the answer, or may have, so nobody can tell whether a person did. Put the "
    f"right one under {CORRECTION}, or work on the file as xtrain wrote it and save it as .xlsx."
)


@dataclass(frozen=True)
class Verdict:
    """What a row's cells say, before it is checked."""

    line: int
    item: ReviewItem
    written: tuple[Cell, ...]
    """The corrections: in the answer's place, in their own column, or in both."""
    mark: bool | None
    is_edited: bool
    """Then `right` is about the answer as it now stands."""

    @property
    def is_empty(self) -> bool:
        """Nobody has touched the row."""
        return not self.written and self.mark is None


def is_touched(row: TableRow, answer: Cell, change: Change, file: ReturnedFile) -> bool:
    if row.is_filled(CORRECTION) or change == "edited":
        return True
    mark = mark_in(row.cell(MARK))
    # A person may have swapped the day and the month, and would then approve the mistake.
    if change == "unclear" or (change == "saved" and mark and is_date(tidied(answer.text))):
        raise CellError(UNCLEAR)
    if change == "saved":
        file.remark(row.line, AS_SAVED if mark is None else MARKED_AS_SAVED)
    return mark is not None


def untouched(row: TableRow, item: ReviewItem) -> Verdict:
    return Verdict(row.line, item, (), None, is_edited=False)


def verdict_of(row: TableRow, item: ReviewItem, edit: Cell | None) -> Verdict:
    mark, cells = mark_in(row.cell(MARK)), (edit, row.cell(CORRECTION))
    written = tuple(cell for cell in cells if cell and cell.text.strip())
    if edit and not written and mark is not False:
        raise CellError(f"The answer was emptied. Write the right one, or mark it {WRONG}.")
    return Verdict(row.line, item, written, mark, is_edited=edit is not None)


def feedback_on(verdict: Verdict, context: ReviewContext, origin: Origin, at: datetime) -> Feedback:
    """Raises CellError."""
    item, check = context.redacted(verdict.item), context.check(verdict.item.release)
    turns = [_checked(correction_in(cell, context.labels), item, check) for cell in verdict.written]
    if turns and not check.is_same(turns[0], turns[-1]):
        raise CellError(f"The answer was changed, and {CORRECTION} says something else. Keep one.")
    correction, rating = next(iter(turns), None), verdict.mark
    if correction and check.is_same(correction, item.answer):
        if rating is False:
            raise CellError(f"It is marked {WRONG}, and its {CORRECTION} is the same answer.")
        correction, rating = None, True
    elif correction:
        if rating and not verdict.is_edited:
            raise CellError(f"It is marked {RIGHT}, and has another {CORRECTION}. Keep one.")
        rating = None
    if rating is not None and item.answer is None:
        raise CellError(f"It has no answer to mark. Put the right one under {CORRECTION}.")
    if rating:
        _require_teachable(item, check)
    fields = {name: value for name, value in item if name in Feedback.model_fields}
    return Feedback(**fields, at=at, origin=origin, correction=correction, rating=rating)


def _require_teachable(item: ReviewItem, check: CorrectionCheck) -> None:
    """Its label may have gone since, or its schema changed."""
    if not item.is_whole:
        raise CellError(f"The answer was cut off. Put a whole one under {CORRECTION}.")
    try:
        check.turn(item.answer if item.tools else item.answer_text, None, item.tools)
    except CorrectionError as error:
        raise CellError(f"The answer cannot be marked {RIGHT}. {error}") from None


def _checked(text: str, item: ReviewItem, check: CorrectionCheck) -> Message:
    if (said := turn_of(text, item.tools)) is None:
        raise CellError('A call reads: <tool_call>{"name": "…", "arguments": {…}}</tool_call>')
    try:
        return check.turn(said if "tool_calls" in said else text, item.answer, item.tools)
    except CorrectionError as error:
        raise CellError(f"The correction cannot be used. {error}") from None
