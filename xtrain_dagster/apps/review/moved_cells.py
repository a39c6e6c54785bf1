"""Predictions that stand beside another row's text, because only some cells were moved."""

from collections import Counter
from dataclasses import dataclass, field

from xtrain_dagster.apps.review.predictions import confidence_of
from xtrain_dagster.apps.review.prompts import Asked
from xtrain_dagster.apps.review.table import PREDICTION, CellError, ReturnedFile, TableRow
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.pipeline.predict.notes import CORRECTION
from xtrain_dagster.pipeline.predict.saved_cells import tidied
from xtrain_dagster.stages.data.wording import fingerprint

FEWEST_MOVED = 3
"""A person may well swap two answers."""
DIGITS_COMPARED = 3


def require_own_confidence(row: TableRow, asked: Asked) -> None:
    """It may have been rounded to any number of digits."""
    if (shown := confidence_of(row)) is None:
        return
    digits = min(len(f"{shown:f}".rstrip("0").partition(".")[2]), DIGITS_COMPARED)
    if all(abs(shown - each.confidence) > 10**-digits for each in asked.noted):
        raise CellError(
            "Its confidence is not what the release gave for its text, as when only some columns "
            "are sorted. Undo that or, if only the confidence was changed, empty it."
        )


@dataclass
class MovedCells:
    """It sees each row in the file's order. Answers are held as hashes."""

    answered: Counter[int] = field(default_factory=Counter)
    old: Counter[int] = field(default_factory=Counter)
    new: Counter[int] = field(default_factory=Counter)
    """These two are of the predictions that were changed."""
    last: str = ""
    directions: set[bool] = field(default_factory=set)
    """Whether a prediction sorts after the one above it. A sorted column has one value here."""
    has_labels: bool = False

    def see(self, row: TableRow, asked: Asked, *, is_edited: bool, has_labels: bool) -> None:
        text, was = tidied(row.cell(PREDICTION).text), int(asked.noted[0].exact)
        self.has_labels |= has_labels
        self.answered[was] += 1
        if is_edited:
            self.old[was] += 1
            self.new[fingerprint(text)] += 1
        if (key := text.casefold()) and key != self.last:
            self.directions |= {key > self.last} if self.last else set()
            self.last = key

    def refuse(self, file: ReturnedFile) -> None:
        """True corrections trade labels too, but not exactly, and into the alphabet's order."""
        is_sorted = self.old == self.new and len(self.directions) == 1
        unique = [] if self.has_labels else [a for a in self.old if self.answered[a] == 1]
        moved = self.old.total() if is_sorted else sum(each in self.new for each in unique)
        if moved >= FEWEST_MOVED and 2 * moved >= self.old.total():
            raise UsageError(
                f"{file.path}: {moved:,} predictions have only changed rows, as when one column "
                "alone is sorted or shifted, so nothing was handed back. Undo that. If it is "
                f"meant, leave the predictions as they were, and add a column named {CORRECTION}."
            )
