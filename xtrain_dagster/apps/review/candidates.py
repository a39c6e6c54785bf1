"""What could be reviewed: suspects, answers that were rated wrong, captures and predictions."""

from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pyarrow.compute as pc

from xtrain_dagster.apps.review.context import ReviewContext
from xtrain_dagster.apps.review.corrected import change_in_row
from xtrain_dagster.apps.review.item import ReviewItem
from xtrain_dagster.apps.review.known import KnownPrompts
from xtrain_dagster.apps.review.predictions import PredictionsFile, confidence_of
from xtrain_dagster.apps.review.sheet import Candidate
from xtrain_dagster.apps.review.table import PREDICTION, TableRow
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.pipeline.predict.notes import CORRECTION
from xtrain_dagster.pipeline.predict.saved_cells import tidied
from xtrain_dagster.stages.data.confirmed_labels import judged_rows, label_hash
from xtrain_dagster.stages.data.row import Row, with_reply
from xtrain_dagster.stages.data.shards import read_groups, rows_in
from xtrain_dagster.traffic.captures import Captures
from xtrain_dagster.traffic.recent import Recent

SURE = 0.9
SUSPECT = "Similar rows have another label"
RATED_WRONG = "Rated wrong, with no correction"
UNSURE, SPOT_CHECK, VARIED = "The model was unsure", "A spot check", "Unlike the other rows"
JUDGED = "suspects with a verdict that the last run has not applied"
CHANGED = "its text or its prediction has changed since predict wrote it, so it is left out."


def suspects(context: ReviewContext, left_out: Counter[str]) -> Iterator[Candidate]:
    """Worst first."""
    if not context.shards:
        return
    ids, rows = pa.array([each.id for each in context.suspects], pa.string()), dict[str, Row]()
    for split in {each.split for each in context.suspects}:
        for group in read_groups(context.shards.path, split, ["id", "row"]):
            rows |= {row.id: row for row in rows_in(group.filter(pc.is_in(group["id"], ids)))}
    judged = judged_rows(context.home, context.file.name)
    hashes = {each.label for each in judged.values()}
    for each in context.suspects:
        *messages, answer = with_reply(row := rows[each.id])
        if row.id in judged or label_hash(messages, answer) in hashes:
            left_out[JUDGED] += 1
            continue
        item = ReviewItem(
            id=f"row-{row.id}",
            messages=tuple(messages),
            has_default_system=context.has_default_system(messages, None)
            or context.has_shared_system(messages),
            tools=row.tools,
            answer=answer,
            row=row.id,
            likelier=each.likelier,
        )
        yield Candidate(item, SUSPECT, f"{each.file}:{each.line}")


def rated_wrong(known: KnownPrompts) -> Iterator[Candidate]:
    for entry in known.rated_wrong:
        yield Candidate(ReviewItem.of(entry), RATED_WRONG, _place(entry.release, entry.at))


def captured(context: ReviewContext) -> Iterator[Candidate]:
    """Only a whole answer to a whole chat can become a row."""
    since = datetime.now(UTC) - timedelta(days=context.file.recipe.serve.capture_days)
    for each in Recent(Captures(context.home, context.file.name), since):
        if each.is_chat and each.is_whole:
            item = ReviewItem(
                id=each.answer_id,
                release=each.release,
                messages=each.messages,
                has_default_system=context.has_default_system(each.messages, each.release),
                tools=each.tools,
                answer=each.answer,
            )
            why, place = _why(each.confidence), _place(each.release, each.at)
            yield Candidate(item, why, place, each.confidence)


def predicted(predictions: PredictionsFile) -> Iterator[Candidate]:
    file = predictions.file
    for row in predictions:
        if PREDICTION not in file.header:
            raise UsageError(f"{file.path} has no column {PREDICTION}. Give a file from predict.")
        if row.is_filled(PREDICTION) and not row.is_filled("error", CORRECTION):
            with file.at(row.line):
                if item := _untouched(row, predictions):
                    confidence = confidence_of(row)
                    place = f"{file.path.name}:{row.line}"
                    yield Candidate(item, _why(confidence), place, confidence)
    file.refuse_problems("cannot be reviewed")


def _untouched(row: TableRow, predictions: PredictionsFile) -> ReviewItem | None:
    asked = predictions.noted(row)
    if asked is None:
        question = predictions.prompts(predictions.release_of(row)).as_written(row)
    elif asked.question and change_in_row(row, asked, predictions) == "same":
        question = asked.question
    else:
        predictions.file.remark(row.line, CHANGED)
        return None
    return predictions.item(row, question, tidied(row.cell(PREDICTION).text))


def _why(confidence: float | None) -> str:
    if confidence is None:
        return VARIED
    return UNSURE if confidence < SURE else SPOT_CHECK


def _place(release: int | None, at: datetime) -> str:
    return f"release {release}, {at:%Y-%m-%d}" if release else f"{at:%Y-%m-%d}"
