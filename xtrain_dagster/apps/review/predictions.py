"""A file that `predict` wrote: each row with its release, its prompt and its answer."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice

from xtrain_dagster.apps.review.context import ReviewContext
from xtrain_dagster.apps.review.item import ReviewItem, turn_of
from xtrain_dagster.apps.review.noted import noted_for, other_recipes
from xtrain_dagster.apps.review.prompts import Asked, Prompts, own_cells
from xtrain_dagster.apps.review.table import PREDICTION, CellError, ReturnedFile, TableRow
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.pipeline.predict.notes import CORRECTION, MARK, PredictionNotes, signature_of
from xtrain_dagster.pipeline.predict.questions import Question

SAMPLE_ROWS = 1000
"""So many show which prediction wrote a file."""


class PredictionsFile:
    def __init__(self, file: ReturnedFile, context: ReviewContext, column: str | None) -> None:
        self.file, self.context, self.column = file, context, column
        self._prompts: dict[int, Prompts] = {}
        self._signatures: list[int] = []

    def __iter__(self) -> Iterator[TableRow]:
        rows = iter(self.file)
        head = [*islice(rows, SAMPLE_ROWS)]
        self._signatures = [
            signature_of(own_cells(row).values(), row.cell(PREDICTION).text, confidence_of(row))
            for row in head
        ]
        return chain(head, rows)

    def release_of(self, row: TableRow) -> int | None:
        """None for a row that someone has added, such as a total. Raises CellError."""
        if "release" not in self.file.header:
            noted = PredictionNotes(self.context.home, self.context.file.name).releases()
            return noted.pop() if len(noted) == 1 else None
        if not (text := row.cell("release").text.strip()):
            return None
        with suppress(ValueError, OverflowError, OSError):
            number = int(float(text.replace(",", ".")))
            if number in self._prompts or self.context.registry.folder(number).is_dir():
                return number
        if not row.is_filled(PREDICTION, CORRECTION, MARK):
            return None
        name = self.context.file.name
        raise CellError(f"{name} has no release {text:.40}. Is it another recipe's file?")

    def prompts(self, release: int | None) -> Prompts:
        """Without a release, the live one makes the prompts."""
        context = self.context
        number = context.registry.usable().number if release is None else release
        if number not in self._prompts:
            notes = noted_for(context.home, context.file.name, number, self._signatures)
            self._refuse_others(number, notes[0].matches if notes else 0)
            self._prompts[number] = Prompts(context, number, notes, self.column)
        return self._prompts[number]

    def noted(self, row: TableRow) -> Asked | None:
        release = self.release_of(row)
        return None if release is None else self.prompts(release).noted(row)

    def item(self, row: TableRow, question: Question, answer: str | None) -> ReviewItem:
        release = self.release_of(row)
        return ReviewItem(
            id="",
            release=release,
            messages=question.messages,
            has_default_system=self.context.has_default_system(question.messages, release),
            tools=question.tools,
            answer=turn_of(answer, question.tools) if answer else None,
            is_whole=not row.is_filled("error"),
        )

    def _refuse_others(self, release: int, own_matches: int) -> None:
        home, name = self.context.home, self.context.file.name
        for other in other_recipes(home, name):
            notes = noted_for(home, other, release, self._signatures)
            if notes and notes[0].matches > own_matches:
                raise UsageError(
                    f"{self.file.path} holds what the recipe {other} answered, more than what "
                    f"{name} did. Give it to xtrain review {other}. If it is {name}'s, leave "
                    "its predictions as they were, and correct them in a column named correction."
                )


def confidence_of(row: TableRow) -> float | None:
    """A workbook's cell holds more digits than it may show."""
    value = getattr(row.named.get("confidence"), "value", None)
    text = row.cell("confidence").text.replace(",", ".").strip() if value is None else str(value)
    with suppress(ValueError):
        number = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
        return number if 0 <= number <= 1 else None
    return None
