"""The rows that a person has corrected or marked in a file that `predict` wrote."""

import re
from collections.abc import Iterator

from xtrain_dagster.apps.review.cells import LOST_CHARACTER, change_of, labels_for
from xtrain_dagster.apps.review.moved_cells import MovedCells, require_own_confidence
from xtrain_dagster.apps.review.predictions import PredictionsFile
from xtrain_dagster.apps.review.prompts import Asked, own_cells
from xtrain_dagster.apps.review.table import PREDICTION, SAVE_WHOLE, CellError, TableRow
from xtrain_dagster.apps.review.verdicts import Verdict, is_touched, untouched, verdict_of
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.pipeline.predict.notes import CORRECTION, MARK, column_hash, verdict_hash
from xtrain_dagster.pipeline.predict.saved_cells import Change, Imprint, imprint_of, tidied

DAMAGED = f"Its text has changed, as in Windows-1252 or when 007 becomes 7. {SAVE_WHOLE}."
NOT_ASKED = (
    "Its text is not one that the release was asked. Undo the change to it, or delete the row. To "
    f"hand it back as it is, empty its release, and put the right answer under {CORRECTION}."
)
NOT_NOTED = (
    "its text has changed, or what the release answered to it is not noted, so a change to the "
    f"prediction itself would not be seen. Only {CORRECTION} and the mark count."
)
BROUGHT = f"its {CORRECTION} or mark came with predict's input, so it counts as untouched."


def corrected_rows(predictions: PredictionsFile) -> Iterator[Verdict]:
    file, is_noted, moved = predictions.file, False, MovedCells()
    unnoted: list[tuple[int, TableRow | None]] = []  # with the row, if it is corrected or marked
    for row in predictions:
        with file.at(row.line):
            if asked := predictions.noted(row):
                is_noted = True
                if verdict := _noted_verdict(row, asked, predictions, moved):
                    yield verdict
            elif row.is_filled(CORRECTION, MARK):
                unnoted.append((row.line, row))
            elif row.is_filled(PREDICTION):
                unnoted.append((row.line, None))
    moved.refuse(file)
    has_columns = not file.header.isdisjoint((CORRECTION, MARK))
    if unnoted and not is_noted and not has_columns and not file.problems:
        raise UsageError(
            f"{file.path}: this home has no note of what {predictions.context.file.name} answered "
            "to these rows, so a corrected prediction cannot be told from an untouched one. Put "
            f"the right answers in a new column named {CORRECTION}."
        )
    for line, marked in unnoted:
        with file.at(line):
            if marked is None:
                file.remark(line, NOT_NOTED)
            elif is_noted and predictions.release_of(marked) is not None:
                raise CellError(NOT_ASKED)
            else:
                yield _unnoted_verdict(marked, predictions)


def change_in_row(row: TableRow, asked: Asked, predictions: PredictionsFile) -> Change:
    """Of its prediction. A damaged text may be that of several rows, and must agree with each."""
    if PREDICTION not in row.named:
        return "same"
    cell, own = row.cell(PREDICTION), predictions.prompts(predictions.release_of(row)).labels
    labels = [*{*predictions.context.labels, *own}]
    if asked.question:
        return change_of(cell, _imprints(asked), labels)
    changes = {change_of(cell, [each], labels) for each in _imprints(asked)}
    return "same" if changes <= {"same", "saved"} else "edited"


def _imprints(asked: Asked) -> set[Imprint]:
    return {Imprint(each.exact, each.saved, each.kind) for each in asked.noted}


def _noted_verdict(
    row: TableRow, asked: Asked, predictions: PredictionsFile, moved: MovedCells
) -> Verdict | None:
    file, prompts = predictions.file, predictions.prompts(predictions.release_of(row))
    for name in own_cells(row):
        is_added = all(column_hash(name) not in each.heading.columns for each in prompts.notes)
        if is_added and row.values[name]:
            file.leave_out(f"the column {name!r}")
    is_marked = row.is_filled(CORRECTION, MARK)
    if is_marked and any(verdict_hash(row.named) == each.verdict for each in asked.noted):
        file.remark(row.line, BROUGHT)
        row = row.without(CORRECTION, MARK)
    change, cell = change_in_row(row, asked, predictions), row.cell(PREDICTION)
    moved.see(row, asked, is_edited=change == "edited", has_labels=bool(prompts.labels))
    if not is_touched(row, cell, change, file):
        return asked.question and untouched(row, predictions.item(row, asked.question, None))
    require_own_confidence(row, asked)
    if asked.question is None:
        raise CellError(DAMAGED)
    answered = [label for label in prompts.labels if imprint_of(label) in _imprints(asked)]
    if len(answered) > 1:
        answered = labels_for(cell, answered)
    answer = next(iter(answered), tidied(cell.text) if change == "same" else None)
    item = predictions.item(row, asked.question, answer)
    return verdict_of(row, item, cell if change == "edited" else None)


def _unnoted_verdict(row: TableRow, predictions: PredictionsFile) -> Verdict:
    prompts = predictions.prompts(predictions.release_of(row))
    cell, question = row.cell(PREDICTION), prompts.as_written(row)
    answer = tidied(cell.text)
    if prompts.labels and answer:
        if len(meant := labels_for(cell, prompts.labels)) != 1:
            raise CellError(
                f"The release has no label {answer!r:.80}. Is it another recipe's file?"
            )
        answer = meant[0]
    item = predictions.item(row, question, answer)
    texts = f"{item.text} {answer}"
    if re.search("\ufffd", texts) or (row.may_lack_characters and LOST_CHARACTER.search(texts)):
        raise CellError(DAMAGED)
    return verdict_of(row, item, None)
