"""`xtrain review`: the rows most worth a person's time, as a sheet."""

import zipfile
from collections import Counter
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from xtrain_dagster.apps.review import candidates
from xtrain_dagster.apps.review.choosing import Chooser
from xtrain_dagster.apps.review.context import ReviewContext
from xtrain_dagster.apps.review.known import KnownPrompts
from xtrain_dagster.apps.review.predictions import PredictionsFile
from xtrain_dagster.apps.review.reading import pending_in
from xtrain_dagster.apps.review.sheet import sheet_rows
from xtrain_dagster.apps.review.table import ReturnedFile
from xtrain_dagster.apps.review.verdicts import AS_SAVED
from xtrain_dagster.base.errors import UsageError, is_disk_full
from xtrain_dagster.base.numbers import first_few
from xtrain_dagster.base.record import Record
from xtrain_dagster.pipeline.predict.output import check_output, is_among, write_output
from xtrain_dagster.store.store import Store

ANOTHER = "Choose another name with --output"


class Reviewed(Record):
    output: Path | None
    """None where there is nothing to review."""
    rows: int
    reasons: dict[str, int]
    """The rows, by why they are in the sheet."""
    left_out: dict[str, int]
    notices: tuple[str, ...]
    headline: str


def write_review(
    context: ReviewContext,
    output: Path,
    rows: int,
    predictions: Path | None = None,
    input_column: str | None = None,
) -> Reviewed:
    _require_free(output, context)
    chooser = Chooser(context, known := KnownPrompts(context))
    file = predictions and ReturnedFile(predictions, Store(context.home.store))
    if file:
        answers = candidates.predicted(PredictionsFile(file, context, input_column))
    else:
        answers = chain(candidates.rated_wrong(known), candidates.captured(context))
    suspects = chooser.allowed([*islice(candidates.suspects(context, chooser.left_out), 2 * rows)])
    # Each kind gets half of the sheet, and whatever the other leaves.
    chosen = chooser.answers(answers, rows - min(len(suspects), rows // 2))
    chosen += suspects[: rows - len(chosen)]
    notices, left_out = file.notices() if file else [], dict(+chooser.left_out)
    if chosen:
        _require_free(output, context)
        try:
            notices += write_output(output, sheet_rows(chosen, context))
        except OSError as error:
            if is_disk_full(error):
                raise
            raise UsageError(f"{output} cannot be written: {error.strerror}.") from None
    reasons = Counter(each.why for each in chosen)
    return Reviewed(
        output=output if chosen else None,
        rows=len(chosen),
        reasons=reasons,
        left_out=left_out,
        notices=(*notices, *context.notices()),
        headline=_written(context, output, reasons, left_out)
        if chosen
        else _nothing(context, predictions, left_out),
    )


def _require_free(output: Path, context: ReviewContext) -> None:
    """Only a sheet of this recipe is replaced, once all that people wrote in it has been read."""
    check_output(output)
    file, data = context.file, context.file.recipe.data
    section = file.recipe.predict
    paths = [*(each.path for each in (data, *data.mix)), data.eval_path, section and section.path]
    if any(path and is_among(output, path, file) for path in paths):
        raise UsageError(f"{output} would be read as data of {file.name}. {ANOTHER}.")
    if not output.exists():
        return
    locks = (f"~${output.name}", f".~lock.{output.name}#")  # Excel's and LibreOffice's
    if any(output.with_name(name).exists() for name in locks):
        raise UsageError(f"{output} is open in a spreadsheet. Close it first. Or: {ANOTHER}.")
    try:
        pending = pending_in(context, output)
    except UsageError:
        pending = None
    if pending is None or pending.origin != "review":
        raise UsageError(
            f"{output} is there, and may hold somebody's work. Hand it back with --read, or "
            f"remove it. Or: {ANOTHER}."
        )
    if unread := len(pending.new) + pending.late:
        raise UsageError(
            f"{output} has {unread:,} verdicts that the feedback lacks. First run: xtrain review "
            f"{file.name} --read {output}\nOr remove it. Or: {ANOTHER}."
        )
    if lines := pending.file.lines.get(AS_SAVED):
        raise UsageError(
            f"{output} has answers that saving or a person changed, as on line {lines[0]}. "
            f"Remove it. Or: {ANOTHER}."
        )
    if added := [*pending.file.unread, *(["comments"] if _has_comments(output) else [])]:
        raise UsageError(
            f"{output} has what somebody added: {first_few(added)}. Remove it. Or: {ANOTHER}."
        )


def _has_comments(path: Path) -> bool:
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as workbook:
        return any("comments" in name.lower() for name in workbook.namelist())
    return False


def _written(
    context: ReviewContext, output: Path, reasons: Counter[str], left_out: dict[str, int]
) -> str:
    return "\n".join(
        [
            f"{reasons.total():,} rows to review: {output}",
            *(f"  {count:>5,}  {why}" for why, count in reasons.items()),
            *([_left_out(left_out)] if left_out else []),
            "Mark each answer right or wrong, or write its correction. An empty row is not used.",
            f"Then run: xtrain review {context.file.name} --read {output}",
        ]
    )


def _nothing(context: ReviewContext, predictions: Path | None, left_out: dict[str, int]) -> str:
    name, recipe = context.file.name, context.file.recipe
    if left_out:
        answers = _left_out(left_out)
    elif predictions:
        answers = f"{predictions} has no untouched answer."
    elif not context.live:
        answers = f"{name} has no release yet. Make one with: xtrain run {name}"
    elif recipe.serve.capture:
        answers = f"No chat has been captured in the last {recipe.serve.capture_days:g} days."
    else:
        answers = "No request is captured. Set serve.capture: true, or give a file from xtrain "
        answers += "predict with --from."
    if not recipe.data.labels:
        labels = "Wrong labels are looked for only with data.labels."
    elif not context.shards:
        labels = f"To look for wrong labels, run: xtrain run {name} --to dataset_shards"
    else:
        labels = "No suspected label waits for a verdict."
    return f"There is nothing to review, so no sheet was written.\n{answers}\n{labels}"


def _left_out(counts: dict[str, int]) -> str:
    return f"Left out: {', '.join(f'{count:,} {cause}' for cause, count in counts.items())}."
