"""The prompt of a row in a `predict` file, made as `predict` made it."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from xtrain_dagster.apps.review.context import ReviewContext
from xtrain_dagster.apps.review.noted import Noted
from xtrain_dagster.apps.review.table import CellError, TableRow
from xtrain_dagster.pipeline.predict.notes import (
    CORRECTION,
    MARK,
    NotedRow,
    column_hash,
    prompt_hashes,
)
from xtrain_dagster.pipeline.predict.questions import Question, Questions
from xtrain_dagster.pipeline.predict.survey import ADDED
from xtrain_dagster.pipeline.predict.trained import trained_on
from xtrain_dagster.releases.released import open_release
from xtrain_dagster.stages.data.readers.columnar import without_nulls
from xtrain_dagster.stages.data.readers.escapes import unguarded, with_line_feeds
from xtrain_dagster.stages.data.values import BadFileError, BadRowError, column_name, parse_json
from xtrain_dagster.store.store import Store


@dataclass(frozen=True)
class Asked:
    question: Question | None
    """None where saving has damaged it."""
    noted: Sequence[NotedRow]


class Prompts:
    """Of one release."""

    def __init__(
        self, context: ReviewContext, number: int, notes: list[Noted], input_column: str | None
    ) -> None:
        folder = context.registry.folder(number)
        release = open_release(folder)
        trained = trained_on(folder, release, context.file, Store(context.home.store))
        self.labels, self.system_prompt = release.answering.labels, trained.system_prompt
        self.notes = [
            each
            for each in notes
            if not input_column
            or column_name(each.heading.input_column or input_column) == column_name(input_column)
        ]
        noted_columns = [each.heading.input_column for each in self.notes]
        likeliest = noted_columns[0] if self.notes and self.notes[0].matches else None
        self.input_column = input_column or likeliest
        self.questions = {
            name: Questions(trained, name, self.labels)
            for name in {self.input_column, *noted_columns}
        }

    def noted(self, row: TableRow) -> Asked | None:
        """None unless the release is known to have been asked it. Raises CellError."""
        found, damaged = list[tuple[Noted, Asked]](), None
        for notes in self.notes:
            if found and notes.matches < found[0][0].matches:
                break
            for question in self._readings(row, notes):
                prompt, letters = prompt_hashes(question, self.system_prompt)
                if noted := notes.find("prompt", prompt):
                    found.append((notes, Asked(question, noted)))
                    break
                if not damaged and (noted := notes.find("letters", letters)):
                    damaged = Asked(None, noted)
        if not found:
            return damaged
        if any(asked.question != found[0][1].question for _, asked in found):
            raise CellError("The release has answered two of its columns. Name one with --input.")
        return Asked(found[0][1].question, [each for _, asked in found for each in asked.noted])

    def as_written(self, row: TableRow) -> Question:
        """Raises CellError."""
        cells, questions = [*own_cells(row).items()], self.questions[self.input_column]
        try:
            return questions.of(_record(cells, questions, is_guarded=row.is_csv))
        except BadRowError as error:
            raise CellError(
                f"No prompt can be made of it: {str(error).rstrip('.')}. If predict was given "
                "--input, give it here too."
            ) from None

    def _readings(self, row: TableRow, notes: Noted) -> Iterator[Question]:
        """Only the input's own columns count, so one that a person has added changes nothing."""
        questions = self.questions[notes.heading.input_column]
        present = {column_hash(name): (name, value) for name, value in row.values.items()}
        cells = [present.get(each, ("", None)) for each in notes.heading.columns]
        # A formula that nobody computed is still the text, as the notes will show.
        cells = [(name, str(value) if isinstance(value, str) else value) for name, value in cells]
        records = [_record(cells, questions, is_guarded=g) for g in (row.is_csv, not row.is_csv)]
        records.append({name: _spaced(value) for name, value in records[0].items()})
        if questions.trained.transform:  # It was given JSON's numbers and lists.
            records.append({name: _parsed(value) for name, value in records[0].items()})
        for at, record in enumerate(records):
            if record not in records[:at]:
                with suppress(BadRowError):
                    yield questions.of(record)


def own_cells(row: TableRow) -> dict[str, Any]:
    others = (*ADDED, CORRECTION, MARK)
    return {name: value for name, value in row.values.items() if column_name(name) not in others}


def _record(
    cells: list[tuple[str, Any]], questions: Questions, *, is_guarded: bool
) -> dict[str, Any]:
    """Undoes what writing did to the input's row."""
    record = {}
    by_position = questions.hints(None, lambda part: None).by_position
    for at, (name, value) in enumerate(cells):
        if isinstance(value, str):
            value = with_line_feeds(unguarded(value) if is_guarded else value)
        if by_position and not name.isdecimal():
            record[str(at)] = value
        elif name:
            earlier = name.removeprefix("input_")
            record[earlier if column_name(earlier) in ADDED else name] = value
    return without_nulls(record)


def _spaced(value: Any) -> Any:
    """Pasting through a web page makes spaces unbreakable."""
    return value.replace("\xa0", " ") if isinstance(value, str) else value


def _parsed(value: Any) -> Any:
    with suppress(BadRowError, BadFileError):
        return parse_json(value) if isinstance(value, str) else value
    return value
