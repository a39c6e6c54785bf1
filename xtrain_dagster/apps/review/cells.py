"""What a person meant by a cell: a label, a mark, or an answer that was changed in its place."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence

from xtrain_dagster.apps.review.table import SAVE_WHOLE, CellError
from xtrain_dagster.pipeline.predict.saved_cells import (
    ERROR,
    MONTH,
    TRUTH,
    Cell,
    Change,
    Imprint,
    change_in,
    date_parts,
    imprint_of,
    is_date,
    tidied,
    value_of,
)
from xtrain_dagster.stages.data.readers.tables import Faulty
from xtrain_dagster.stages.data.wording import normalise

RIGHT, WRONG = "right", "wrong"
MARKS = (
    TRUTH
    | dict.fromkeys((RIGHT, "r", "correct", "yes", "y", "ok", "good", "1", "✓", "✔", "✅"), True)
    | dict.fromkeys((WRONG, "w", "incorrect", "no", "n", "bad", "0", "✗", "✘", "❌"), False)
)
LOST_CHARACTER = re.compile(r"(?<!\S)(?![^\s/=]*[/=])(\S*\?[^\W\d]|\?\?)")
"""A question mark before a letter, or several alone, but not in an address."""


def mark_in(cell: Cell) -> bool | None:
    text = normalise(cell.text).strip(".!\ufe0f")
    if text and text not in MARKS:
        raise CellError(f"{cell.text!r:.40} is no mark. Write {RIGHT} or {WRONG}, or nothing.")
    return MARKS.get(text)


def labels_for(cell: Cell, labels: Sequence[str]) -> list[str]:
    """Those that it may stand for, by the strictest way of reading it that gives any."""
    if cell.text in labels:
        return [cell.text]
    readings = ([label for label in labels if fits(label)] for fits in _readings(cell))
    return next(filter(None, readings), [])


def _readings(cell: Cell) -> Iterator[Callable[[str], bool]]:
    text = tidied(cell.text)
    yield lambda label: tidied(label) == text
    yield lambda label: normalise(label) == normalise(text)
    yield lambda label: _words(label) == _words(text)
    if cell.may_be_converted and (value := value_of(text)):
        if not is_date(text):
            yield lambda label: value_of(label) == value
        yield lambda label: _is_date_from(text, label)
    yield lambda label: _lost_accents(text, label, is_misread=cell.may_lack_characters)


def _words(text: str) -> str:
    return re.sub(r"(?<=[^\W\d])[_ -]+(?=[^\W\d])", " ", normalise(text)).removesuffix(".")


def _is_date_from(date: str, label: str) -> bool:
    """Excel adds this year to `1-2`, and the first day to `Mar-24`."""
    parts, own = Counter(date_parts(date)), Counter(date_parts(label))
    is_whole = parts.total() > 2 or re.search(MONTH, date.casefold()) is not None
    return is_whole and own.total() > 1 and own <= parts


def _lost_accents(text: str, label: str, *, is_misread: bool) -> bool:
    if len(text) != len(label):
        return False
    other = [(new, old) for new, old in zip(text, label, strict=True) if new != old]
    return 2 * len(other) < len(label) and all(
        not old.isascii() and (new == "?" or (is_misread and not new.isascii()))
        for new, old in other
    )


def change_of(cell: Cell, were: Collection[Imprint], labels: Sequence[str]) -> Change:
    """Of the answer's cell. `were` are the answers that it may have held."""
    changes = {change_in(cell, each) for each in were}
    if "same" in changes:
        return "same"
    if not (meant := labels_for(cell, labels)):
        return "saved" if "saved" in changes else "unclear" if "unclear" in changes else "edited"
    if len(meant) == 1 and imprint_of(meant[0]) in were:
        return "same"
    return "unclear" if len(meant) > 1 or "saved" in changes else "edited"


def correction_in(cell: Cell, labels: Sequence[str]) -> str:
    """An unknown label is given back as it is, for the check that all corrections get."""
    if len(meant := labels_for(cell, labels)) > 1:
        raise CellError(
            f"{cell.text!r:.80} may stand for {meant[0]!r} or for {meant[1]!r}. Write the label "
            "as it is spelt, in a cell that is formatted as text."
        )
    if meant:
        return meant[0]
    if isinstance(cell.text, Faulty) or ERROR.fullmatch(cell.text.strip()):
        raise CellError(
            f"The spreadsheet took {cell.text!r:.80} for a formula. Type an apostrophe before it."
        )
    is_damaged = re.search("[\ufffd\ud800-\udfff]", cell.text)
    if is_damaged or (cell.may_lack_characters and not labels and LOST_CHARACTER.search(cell.text)):
        raise CellError(f"The correction lost characters when it was saved. {SAVE_WHOLE}.")
    return tidied(cell.text)
