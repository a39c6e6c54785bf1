"""Whether a new recipe redacts: what personal data there is, and whether it is the answers."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice

from xtrain_dagster.apps.init.extraction import EVERY_KIND, kinds_answered
from xtrain_dagster.apps.init.options import InitOptions
from xtrain_dagster.apps.init.survey import Survey
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.personal_data.redaction import PLACEHOLDERS
from xtrain_dagster.recipe.redact import KINDS
from xtrain_dagster.stages.data.redacting.answers import FEWEST_BROKEN, taught_replies
from xtrain_dagster.stages.data.redacting.rows import redacted_row
from xtrain_dagster.stages.data.row import Row, content_id, dump_row

MOST_ROWS, MOST_CHARACTERS = 100_000, 2**25
"""What is searched where the sample shows nothing."""
FEWEST_ANSWERS, SHARE_OF_ANSWERS = 5, 0.05
"""A stray answer that is an address does not make the task an extraction."""


@dataclass(frozen=True)
class Privacy:
    is_on: bool
    seen: dict[str, int]
    """The values of each kind."""
    rows_searched: int
    answers: int
    """Those that are such values."""
    answer_kinds: tuple[str, ...]
    is_extraction: bool
    mentions: int
    """The answers that hold a value anywhere."""

    @property
    def other_kinds(self) -> list[str]:
        return [kind for kind in KINDS if kind not in self.answer_kinds]

    def summary(self) -> str:
        if not self.seen:
            return "on; no personal data was seen" if self.is_on else ""
        counts = ", ".join(f"{count:,} {kind}" for kind, count in self.seen.items())
        return f"{'on' if self.is_on else 'off'}; {self.rows_searched:,} rows hold {counts}"

    def notices(self) -> list[str]:
        values = f"{self.answers:,} of the answers are such values ({', '.join(self.answer_kinds)})"
        others = f"data.redact: {{kinds: [{', '.join(self.other_kinds)}]}}"
        if self.is_on and self.answers:
            keep = f"write {others}" if self.other_kinds else "pass --no-redact"
            return [
                f"data.redact is on, since the data holds personal data. But {values}, and the "
                f"model will learn to write placeholders there. To keep those, {keep}."
            ]
        if self.is_on and self.seen:
            learnt = (
                f" The model learns to write them where answers have one, as {self.mentions:,} do."
            )
            return [
                "data.redact is on, since the data holds personal data. Placeholders such as "
                f"{PLACEHOLDERS[next(iter(self.seen))]} replace it, in training and in serving."
                f"{learnt if self.mentions else ''} To keep some kinds, list the others in "
                "data.redact.kinds; to keep all, pass --no-redact."
            ]
        if self.is_extraction:
            some = f" To replace the other kinds, write {others}." if self.other_kinds else ""
            return [
                f"The data holds personal data, but data.redact is off: {values}, as in "
                "extraction, and the model would learn to write placeholders."
                f"{some} To replace all, pass --redact."
            ]
        return []


def choose_privacy(found: Survey, options: InitOptions, *, has_labels: bool) -> Privacy:
    sample = [*found.rows, *found.waiting]
    seen, holding, searched = _search(sample)
    if not seen and found.every_row:
        seen, holding, searched = _search(_as_far_as_is_quick(found.every_row()))
    kinds = [each for row in holding for each in kinds_answered(row)]
    are_many = len(kinds) >= SHARE_OF_ANSWERS * max(1, min(searched, found.total))
    # Among many tools or tasks few answers are values, though most rows that hold one are for it.
    is_extraction = are_many or len(kinds) >= max(FEWEST_ANSWERS, len(holding) / 2)
    if has_labels:  # A run stops rather than lose a label.
        kinds = _kinds_in(reply["content"] for row in holding for reply in taught_replies(row))
        listed = _kinds_in(options.label_list)
        in_all = len(kinds) * max(1, found.total / searched)
        kinds, is_extraction = kinds or listed, bool(listed) or in_all >= FEWEST_BROKEN
    return Privacy(
        is_on=bool(seen) and not is_extraction if options.redact is None else options.redact,
        seen=dict(seen.most_common()),
        rows_searched=searched,
        answers=len(kinds),
        answer_kinds=tuple(kind for kind in KINDS if any(kind in each for each in kinds)),
        is_extraction=is_extraction,
        mentions=sum(taught_replies(row) != taught_replies(_redacted(row)) for row in holding),
    )


@contextmanager
def errors_without_values(place: str, options: InitOptions) -> Iterator[None]:
    """An error may quote a row before it is known whether the recipe redacts."""
    try:
        yield
    except UsageError as error:
        shown = place.join(map(EVERY_KIND.text, str(error).split(place)))
        if options.redact is False or shown == str(error):
            raise
        raise UsageError(f"{shown} With --no-redact, this shows the values.") from None


def redacted_survey(found: Survey) -> Survey:
    """So that the settings suit the rows that a run will have, and no value is shown."""
    return replace(
        found,
        rows=[_redacted(row) for row in found.rows],
        waiting=[_redacted(row) for row in found.waiting],
        used=EVERY_KIND.texts(found.used),
        left_out=EVERY_KIND.texts(found.left_out),
    )


def _redacted(row: Row, counts: Counter[str] | None = None) -> Row:
    changed = redacted_row(row, EVERY_KIND, counts)
    return row if changed == row else replace(changed, id=content_id(dump_row(changed)))


def _kinds_in(labels: Iterable[str]) -> list[set[str]]:
    """For each one that holds a value."""
    found = []
    for label in labels:
        if EVERY_KIND.text(label, counts := Counter[str]()) != label:
            found.append({*counts})
    return found


def _search(rows: Iterable[Row]) -> tuple[Counter[str], list[Row], int]:
    """The values by kind, the rows that hold any, and the number of all rows."""
    seen, holding, searched = Counter[str](), [], 0
    for row in rows:
        searched += 1
        if _redacted(row, seen) is not row:
            holding.append(row)
    return seen, holding, searched


def _as_far_as_is_quick(rows: Iterable[Row]) -> Iterator[Row]:
    characters = 0
    for row in islice(rows, MOST_ROWS):
        yield row
        if (characters := characters + len(dump_row(row))) > MOST_CHARACTERS:
            return
