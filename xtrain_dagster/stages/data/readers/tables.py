"""CSV and TSV, and any cells under a header that may not be the first row."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

from xtrain_dagster.stages.data.columns import READ
from xtrain_dagster.stages.data.readers.escapes import is_predictions, unguarded
from xtrain_dagster.stages.data.readers.header import HEADER_WITHIN, find_header, opens_with_names
from xtrain_dagster.stages.data.readers.lines import FENCE, first_lines, read_lines
from xtrain_dagster.stages.data.readers.record import Hints, Records
from xtrain_dagster.stages.data.readers.written import Cells, with_blank_rows, written_row
from xtrain_dagster.stages.data.values import (
    MAX_ROW_BYTES,
    BadFileError,
    BadRowError,
    column_name,
    too_large,
)

DELIMITERS = ",;\t|"
NO_DELIMITER = "\udfff"
"""No text that was read holds it, so each row is one cell."""
SAMPLE_CHARACTERS = 1 << 16
ROWS_THAT_SHOW_A_TABLE = 5


class Faulty(str):
    """A cell with no value to learn from. It costs its row if its column is used."""

    cause: str

    def __new__(cls, text: str, cause: str = "") -> "Faulty":
        cell = super().__new__(cls, text)
        cell.cause = cause
        return cell


def read_csv(stream: io.BufferedReader, hints: Hints) -> Records:
    csv.field_size_limit(MAX_ROW_BYTES)
    first = stream.peek(SAMPLE_CHARACTERS).partition(b"\n")[0].decode("utf-8-sig", "replace")
    is_guarded = not hints.keeps_escapes and is_predictions(re.split(r'[,;\t|"\r]', first))
    lines = read_lines(stream, "" if is_guarded or hints.keeps_all else None)
    head = first_lines(lines, SAMPLE_CHARACTERS)
    if head and head[0].strip().lower().startswith("sep="):  # Excel's note of its delimiter
        head[0] = "\n"
    rows = _split(chain(head, lines), *_dialect(head, hints))
    if head and FENCE.fullmatch(head[0].strip()):
        rows = (row for row in rows if len(row[1]) != 1 or not FENCE.fullmatch(row[1][0]))
    if is_guarded:
        rows = ((line, [*map(unguarded, cells)]) for line, cells in rows)
    yield from under_header(rows, hints)


def _dialect(head: list[str], hints: Hints) -> tuple[str, bool]:
    """The delimiter, and whether a space after it is padding."""

    def rows_by(delimiter: str, padded: bool = True) -> list[Cells]:
        cut = (line[:SAMPLE_CHARACTERS] for line in head)
        reader = csv.reader(cut, delimiter=delimiter, skipinitialspace=padded)
        return [(0, cells) for cells in islice(filter(None, reader), HEADER_WITHIN)]

    def fit(delimiter: str) -> tuple[int, float]:
        rows = rows_by(delimiter)
        widths = Counter(len(cells) for _, cells in rows if len(cells) > 1)
        return find_header(rows, hints)[1], max(widths.values(), default=0) / max(len(rows), 1)

    scores = {delimiter: fit(delimiter) for delimiter in DELIMITERS}
    if (
        len({known for known, _ in scores.values()}) == 1
        and scores[","][0]
        and not hints.of_prompts
    ):
        return ",", False  # The header has one column, so a semicolon is part of the text.
    delimiter = max(scores, key=scores.__getitem__)
    rows = rows_by(delimiter, padded=False)
    index, known = find_header(rows, hints)
    if hints.of_prompts and rows and _is_one_column(rows, index, known, hints):
        return NO_DELIMITER, False
    spaced = [cell.startswith(" ") for cell in rows[index][1]] if known else []
    return delimiter, len(spaced) > 1 and not spaced[0] and all(spaced[1:])


def _is_one_column(rows: list[Cells], header: int, known: int, hints: Hints) -> bool:
    """Whether the delimiter that split these rows is only punctuation in their text."""
    split = [cells for _, cells in rows if len(cells) > 1]
    if not hints.by_position:
        if known:
            return len(rows[header][1]) == 1
        return len(rows[0][1]) == 1 and 2 * len(split) <= len(rows)
    if set(hints.columns) != {"0"}:
        return False
    # A sentence has a space after its comma.
    if 2 * sum(not cells[-1].startswith(" ") for cells in split) > len(rows):
        return False
    if len(split) < len(rows) or len(set(map(len, split))) > 1:
        return True
    if len(rows) < ROWS_THAT_SHOW_A_TABLE:
        raise BadFileError(
            "cannot tell whether it has one column or more. Put each text in quotes."
        )
    return False


def _split(lines: Iterable[str], delimiter: str, padded: bool) -> Iterator[Cells]:
    held: list[str] = []
    start, size = 1, 0

    def watched() -> Iterator[str]:
        nonlocal size
        for line in lines:
            held.append(line)
            if (size := size + len(line)) > MAX_ROW_BYTES + 1:
                raise too_large(start)
            yield line

    reader = csv.reader(watched(), delimiter=delimiter, strict=True, skipinitialspace=padded)
    while True:
        start, size = reader.line_num + 1, 0
        held.clear()
        try:
            cells = next(reader, None)
        except csv.Error:
            if len(held) > 1 or held[0].count('"') % 2:
                cause = (
                    "a quote opens here and is not closed where a cell ends. Double it or close it."
                )
                raise BadFileError(cause, start) from None
            cells = next(csv.reader(held, delimiter=delimiter, quoting=csv.QUOTE_NONE))
        if cells is None:
            return
        yield start, cells


def under_header(rows: Iterator[Cells], hints: Hints) -> Records:
    rows = rows if hints.keeps_all else filter(_is_filled, rows)
    taken = _first_filled(rows)
    head = [*filter(_is_filled, taken)]
    if not head:
        return

    def from_line(first: int, width: int) -> Iterator[Cells]:
        rest = chain((row for row in taken if row[0] >= first), rows)
        return with_blank_rows(rest, width) if hints.keeps_all else rest

    line, first = head[0]
    numbers = [*filter(None, map(column_name, first))]
    # pandas numbers the columns that have no name.
    if hints.by_position and numbers != [*map(str, range(len(numbers)))]:
        widths = [len(cells) for _, cells in head]
        # A workbook's first row ends at its last filled cell.
        width = max(len(first), max(widths, key=widths.count)) if hints.keeps_all else len(first)
        header = [str(at) for at in range(width)]
        if opens_with_names(head):
            hints.leave_out(f"line {line}, which names the columns")
            line, header = line + 1, [cell.strip() for cell in first]
        yield from _by_position(from_line(line, len(header)), header, hints)
        return
    index = 0 if is_predictions(first) else find_header(head, hints)[0]
    line, header = head[index][0], [cell.strip() for cell in head[index][1]]
    names = Counter(map(column_name, header))
    for name in (*sorted(READ), *map(column_name, hints.columns)):
        if names[name] > 1:
            raise BadFileError(f"two columns are named {name}. Rename one of them.", line)
    hints.header_is([*filter(None, header)])
    least = 1 if hints.keeps_all else max(len(names), 2)
    if any(len([*filter(str.strip, cells)]) >= least for _, cells in head[:index]):
        hints.leave_out(f"the rows above the header on line {line}")
    yield from _by_name(from_line(line + 1, len(header)), header, hints)


def _is_filled(row: Cells) -> bool:
    return any(cell.strip() for cell in row[1])


def _first_filled(rows: Iterator[Cells]) -> list[Cells]:
    """As many as may hold the header, with the blank ones between them."""
    taken, filled = [], 0
    while filled < HEADER_WITHIN and (row := next(rows, None)):
        taken.append(row)
        filled += _is_filled(row)
    return taken


def _by_position(rows: Iterator[Cells], header: list[str], hints: Hints) -> Records:
    for line, cells in rows:
        used = [cell for at, cell in enumerate(cells) if str(at) in hints.columns]
        if hints.keeps_all:
            yield line, written_row(header, cells, _surplus(cells, header) or cells)
        else:
            yield line, _fault(used) or cells


def _by_name(rows: Iterator[Cells], header: list[str], hints: Hints) -> Records:
    wanted = {*READ, *map(column_name, hints.columns)}
    used_at = [at for at, name in enumerate(header) if column_name(name) in wanted]
    if hints.keeps_all:  # Its reader knows better which cells it needs.
        used_at = []
    nameless = {at for at, name in enumerate(header) if not name and not hints.keeps_all}
    is_name_a_text = hints.keeps_all and len(header) == 1
    for line, cells in rows:
        if [cell.strip() for cell in cells] == header and not is_name_a_text:
            continue  # exports that were joined end to end
        padded = [*cells, *[""] * (len(header) - len(cells))]
        record: object = _surplus(cells, header)
        if record is None:
            for at in sorted(nameless):
                is_row_number = at == 0 and padded[at].isdecimal()  # as pandas writes them
                if padded[at].strip() and not is_row_number:
                    hints.leave_out(f"column {at + 1}, which has no name")
                    nameless.remove(at)
            named = {name: cell for name, cell in zip(header, padded, strict=False) if name}
            record = _fault(padded[at] for at in used_at) or named
        yield line, written_row(header, padded, record) if hints.keeps_all else record


def _surplus(cells: Sequence[str], header: list[str]) -> BadRowError | None:
    if not any(cell.strip() for cell in cells[len(header) :]):
        return None
    cause = f"it has {len(cells)} cells under {len(header)} columns (is a cell not quoted?)"
    return BadRowError(cause)


def _fault(cells: Iterable[str]) -> BadRowError | None:
    return next((BadRowError(cell.cause) for cell in cells if isinstance(cell, Faulty)), None)
