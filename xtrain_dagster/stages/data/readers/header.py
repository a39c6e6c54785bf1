"""Which of a table's first rows names its columns."""

from collections import Counter
from collections.abc import Sequence

from xtrain_dagster.stages.data.columns import KNOWN, READ
from xtrain_dagster.stages.data.readers.record import Hints
from xtrain_dagster.stages.data.readers.written import Cells
from xtrain_dagster.stages.data.values import column_name

HEADER_WITHIN = 30
SENTENCE_WORDS = 4


def find_header(rows: Sequence[Cells], hints: Hints) -> tuple[int, int]:
    """The index of the header, and how many of its names are known."""
    wanted = KNOWN | {column_name(name) for name in hints.columns if not name.isdecimal()}
    known = [
        len({column_name(cell) for cell in cells if len(cell) < 200} & wanted) for _, cells in rows
    ]
    filled = [sum(1 for cell in cells if cell.strip()) for _, cells in rows]
    usual = Counter(count for count in filled if count).most_common(1)
    scores = [(k, n >= usual[0][0] if usual else False) for k, n in zip(known, filled, strict=True)]
    best = max(range(len(rows)), key=scores.__getitem__, default=0)
    first = next((at for at, (_, is_full) in enumerate(scores) if is_full), best)
    if first < best and known[best] == 1 and _is_one_more_row(rows, best, wanted):
        return first, known[first]
    return best, max(known, default=0)


def _is_one_more_row(rows: Sequence[Cells], index: int, wanted: frozenset[str]) -> bool:
    """Whether its one known name is only a label, as `question` is in a column of categories."""
    cells = rows[index][1]
    at = next(at for at, cell in enumerate(cells) if column_name(cell) in wanted)
    column = [other[at] for _, other in rows if len(other) > at and other != cells]
    beside_a_sentence = any(len(cell.split()) >= SENTENCE_WORDS for cell in cells)
    return cells[at] in column or (beside_a_sentence and len(set(column)) <= len(column) / 2)


def opens_with_names(rows: Sequence[Cells]) -> bool:
    """A known name that comes again in its column, or stands beside a sentence, is a label."""
    (_, first), *others = rows
    names = [
        cell
        for at, cell in enumerate(first)
        if column_name(cell) in READ
        and not any(cell in cells[at : at + 1] for _, cells in others if cells != first)
    ]
    has_a_sentence = any(len(cell.split()) >= SENTENCE_WORDS for cell in first)
    return len(names) >= (2 if has_a_sentence else 1)
