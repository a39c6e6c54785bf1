"""Which of a table's first rows names its columns."""

from collections import Counter
from collections.abc import Sequence

from xtrain_dagster.stages.data.columns import KNOWN, READ
from xtrain_dagster.stages.data.readers.record import QUESTION, Hints
from xtrain_dagster.stages.data.readers.written import Cells
from xtrain_dagster.stages.data.values import column_name

HEADER_WITHIN = 30
SENTENCE_WORDS = 4


def find_header(rows: Sequence[Cells], hints: Hints) -> tuple[int, int]:
    """The index of the header, and how many of its names are known."""
    if hints.keeps_all:
        return _header_of_questions(rows, hints)
    wanted = KNOWN | hints.own_names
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


def _header_of_questions(rows: Sequence[Cells], hints: Hints) -> tuple[int, int]:
    """The first row that names the question's column, however many known words a later one has.

    The recipe's name for that column counts as two names, and a usual one as one.
    """
    filled = [[at for at, cell in enumerate(cells, 1) if cell.strip()] for _, cells in rows]
    widths = [max(each, default=0) for each in filled]
    usual = max(filter(None, widths), key=widths.count, default=0)
    first = next((at for at, n in enumerate(widths) if n >= usual and len(filled[at]) > 1), 0)
    for count, wanted in ((2, hints.own_names), (1, QUESTION)):
        naming = [
            at
            for at, (_, cells) in enumerate(rows)
            if any(len(cell) < 200 and column_name(cell) in wanted for cell in cells)
        ]
        if count == 1:  # A usual name may be a row's category.
            naming = [at for at in naming if at <= first or not _is_data(rows, at, wanted)]
        if naming:  # A title is narrower than its table.
            return next((at for at in naming if 2 * widths[at] > usual), naming[0]), count
    # pandas leaves the first of two columns without a name.
    return (0 if usual == 2 and filled[0] == [2] else first), 0


def _is_data(rows: Sequence[Cells], index: int, wanted: frozenset[str]) -> bool:
    cells = rows[index][1]
    if any(len(cell.split()) >= SENTENCE_WORDS or cell.isdecimal() for cell in cells):
        return True
    return _is_one_more_row(rows, index, wanted)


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
