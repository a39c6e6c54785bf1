"""`xtrain review --read`: a sheet or a corrected file of predictions, into the feedback log."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from xtrain_dagster.apps.review.context import ReviewContext
from xtrain_dagster.apps.review.corrected import corrected_rows
from xtrain_dagster.apps.review.item import ReviewItem, turn_text
from xtrain_dagster.apps.review.predictions import PredictionsFile
from xtrain_dagster.apps.review.sheet import sheet_verdicts
from xtrain_dagster.apps.review.table import CARRIED, PREDICTION, CellError, ReturnedFile
from xtrain_dagster.apps.review.verdicts import Origin, Verdict, feedback_on
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.numbers import first_few
from xtrain_dagster.base.record import Record
from xtrain_dagster.pipeline.predict.notes import CORRECTION
from xtrain_dagster.stages.data.eval_sets.answers import plain_answer
from xtrain_dagster.stages.data.kinds import kind_for
from xtrain_dagster.store.store import Store
from xtrain_dagster.traffic.feedback import Feedback

OUTDATED = "newer feedback says otherwise, and stands. To overrule it, add --overrule."
EXCLUDED = "it is excluded or erased, or is like such a row, so it is not kept."
STANDS = "it is untouched, and an earlier verdict on it stands. To take that back, give another."
GUESSED = (
    "the file is not Unicode, so its encoding is a guess. If the correction does not hold {}, "
    "save the file as .xlsx and hand it back again."
)
NO_PAIR = (
    "the answer that was corrected is gone, so it gives no preference pair. A column named "
    f"{CORRECTION} keeps both."
)


class HandedBack(Record):
    file: Path
    corrected: int
    right: int
    wrong: int
    """These three are new in the log. The last have no correction."""
    known: int
    """The log had these verdicts already."""
    outdated: int
    excluded: int
    notices: tuple[str, ...]

    @property
    def headline(self) -> str:
        if self.corrected or self.right or self.wrong:
            known = f" {self.known:,} had been handed back already." if self.known else ""
            return (
                f"Handed back from {self.file}: {self.corrected:,} corrected, {self.right:,} "
                f"marked right, {self.wrong:,} marked wrong without a correction.{known}"
            )
        if self.known or self.outdated or self.excluded:
            return f"{self.file} adds nothing to the feedback."
        return (
            f"No row of {self.file} is corrected or marked, so nothing was handed back. Change an "
            f"answer, or fill in a column named {CORRECTION} or right or wrong."
        )


@dataclass
class Pending:
    """What a file would add to the log."""

    file: ReturnedFile
    origin: Origin
    new: list[Feedback] = field(default_factory=list)
    known: int = 0
    late: int = 0
    """Verdicts that the log has never had, and that are older than what it has."""


def read_back(
    context: ReviewContext, path: Path, input_column: str | None = None, *, overrule: bool = False
) -> HandedBack:
    """All of it or, with a UsageError that names each bad line, nothing."""
    pending = pending_in(context, path, input_column, overrule=overrule)
    if pending.new:
        context.log.add(pending.new)
    ratings, lines = [each.rating for each in pending.new], pending.file.lines
    return HandedBack(
        file=path,
        corrected=ratings.count(None),
        right=ratings.count(True),
        wrong=ratings.count(False),
        known=pending.known,
        outdated=len(lines.get(OUTDATED, ())),
        excluded=len(lines.get(EXCLUDED, ())),
        notices=(*pending.file.notices(), *context.notices()),
    )


def pending_in(
    context: ReviewContext, path: Path, input_column: str | None = None, *, overrule: bool = False
) -> Pending:
    now, file = datetime.now(UTC), ReturnedFile(path, Store(context.home.store))
    origin, verdicts = _verdicts(file, context, input_column)
    found: dict[str, tuple[int, Feedback]] = {}
    standing = _standing(context, origin)
    for verdict in verdicts:
        if verdict.is_empty:
            if standing and (verdict.item.id or context.redacted(verdict.item).id) in standing:
                file.remark(verdict.line, STANDS)
            continue
        with file.at(verdict.line):
            entry = feedback_on(verdict, context, origin, now)
            if words := _guessed_words(verdict, entry, context):
                file.remark(verdict.line, GUESSED.format(first_few(words)))
            line, first = found.setdefault(entry.id, (verdict.line, entry))
            if _says(first) != _says(entry):
                raise CellError(f"Line {line} has the same text, and says otherwise. Keep one.")
    file.refuse_problems("has bad cells, so nothing of it was handed back")
    pending, (history, erased) = Pending(file, origin), _history(context, set(found))
    saved = datetime.fromtimestamp(path.stat().st_mtime, UTC)
    entries = [found[each] for each in sorted(found)]  # Sorting the file changes nothing.
    excluded = context.excluded([_as_item(entry) for _, entry in entries])
    wants_pairs = kind_for(context.file.recipe) == "preference"
    for at, (line, entry) in enumerate(entries):
        earlier = history.get(entry.id, [])
        if at in excluded or (entry.id in erased and not earlier and not overrule):
            file.remark(line, EXCLUDED)
        elif earlier and _is_known(entry, earlier[-1]):
            pending.known += 1
        elif not overrule and _is_overruled(entry, earlier):
            file.remark(line, OUTDATED)
        elif not overrule and earlier and _is_late(entry, earlier[-1], saved):
            file.remark(line, OUTDATED)
            pending.late += 1
        else:
            pending.new.append(entry)
            if wants_pairs and entry.answer is None:
                file.remark(line, NO_PAIR)
    return pending


def _verdicts(
    file: ReturnedFile, context: ReviewContext, input_column: str | None
) -> tuple[Origin, Iterator[Verdict]]:
    next(iter(file), None)
    if CARRIED in file.header:
        if input_column:
            raise UsageError(f"--input is for a file from predict, and {file.path} is a review.")
        return "review", sheet_verdicts(file, context)
    if PREDICTION in file.header or {CORRECTION, "release"} <= file.header:
        return "predictions", corrected_rows(PredictionsFile(file, context, input_column))
    raise UsageError(
        f"{file.path} has neither the column review id, as a sheet from xtrain review has, nor "
        f"{PREDICTION}, as a file from xtrain predict has. If it was deleted, put it back."
    )


def _standing(context: ReviewContext, origin: Origin) -> set[str]:
    """The ids whose latest verdict came from such a file."""
    latest = {entry.id: entry.origin for _, entry in context.log.entries()}
    return {each for each in latest if latest[each] == origin}


def _guessed_words(verdict: Verdict, entry: Feedback, context: ReviewContext) -> list[str]:
    """One byte is another letter in each code page. A label is checked against the list."""
    is_guessed = not context.labels and any(cell.may_lack_characters for cell in verdict.written)
    words = turn_text(entry.correction).split() if is_guessed and entry.correction else []
    return [f"{word!r:.40}" for word in words if not word.isascii()]


def _history(context: ReviewContext, ids: set[str]) -> tuple[dict[str, list[Feedback]], set[str]]:
    """The entries with these ids, oldest first, and the ids that have been erased."""
    history, erased = defaultdict[str, list[Feedback]](list), set()
    for each in context.log.logged():
        if each.id in ids and each.record:
            history[each.id].append(each.read())
        elif each.id in ids:
            erased.add(each.id)
    return history, erased


def _as_item(entry: Feedback) -> ReviewItem:
    """As the row that it would give."""
    return ReviewItem.of(entry).model_copy(update={"answer": entry.correction or entry.answer})


def _says(entry: Feedback) -> tuple[bool, str]:
    """Whether it names a right answer or a wrong one, and that answer."""
    said = entry.correction or entry.answer
    return entry.rating is not False, plain_answer(turn_text(said)) if said else ""


def _is_known(entry: Feedback, latest: Feedback) -> bool:
    if entry.rating is not False:
        return _says(entry) == _says(latest)
    if latest.rating is False:  # A review's `wrong` is kept, so that no other one asks again.
        return _says(entry) == _says(latest) and entry.origin == latest.origin
    # A later release's mistake takes nothing from the right answer that is known.
    return entry.answer != latest.answer and _says(entry)[1] != _says(latest)[1]


def _is_overruled(entry: Feedback, earlier: list[Feedback]) -> bool:
    said = [_says(each) for each in earlier if each.release == entry.release]
    return _says(entry) in said and _says(entry) != _says(earlier[-1])


def _is_late(entry: Feedback, latest: Feedback, saved: datetime) -> bool:
    return saved < latest.at and _says(entry) != _says(latest)
