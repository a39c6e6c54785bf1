"""CSV, TSV and xlsx: cells under a header that may not be the first row."""

import csv
import io
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from xtrain_dagster.stages.data.columns import KNOWN
from xtrain_dagster.stages.data.readers.lines import FENCE, read_lines
from xtrain_dagster.stages.data.readers.record import Hints, Records
from xtrain_dagster.stages.data.values import (
    MAX_ROW_BYTES,
    BadFileError,
    BadRowError,
    as_text,
    column_name,
    too_large,
)

Cells = tuple[int, Sequence[Any]]

DELIMITERS = ",;\t|"
HEADER_WITHIN = 30
SENTENCE_WORDS = 4
SAMPLE_CHARACTERS = 1 << 16
MAX_SHARED_STRINGS = 512 << 20


def read_csv(stream: io.BufferedReader, hints: Hints) -> Records:
    csv.field_size_limit(MAX_ROW_BYTES)
    lines = read_lines(stream)
    head, size = [], 0
    while size < SAMPLE_CHARACTERS and (line := next(lines, None)) is not None:
        head.append(line)
        size += len(line)
    if head and head[0].strip().lower().startswith("sep="):  # Excel's note of its delimiter
        head[0] = "\n"
    rows = _split(chain(head, lines), *_dialect(head, hints))
    if head and FENCE.fullmatch(head[0].strip()):
        rows = (row for row in rows if len(row[1]) != 1 or not FENCE.fullmatch(row[1][0]))
    yield from _under_header(rows, hints)


def _dialect(head: list[str], hints: Hints) -> tuple[str, bool]:
    """The delimiter, and whether a space after it is padding."""

    def rows_by(delimiter: str, padded: bool = True) -> list[Cells]:
        cut = (line[:SAMPLE_CHARACTERS] for line in head)
        reader = csv.reader(cut, delimiter=delimiter, skipinitialspace=padded)
        return [(0, cells) for cells in islice(filter(None, reader), HEADER_WITHIN)]

    def fit(delimiter: str) -> tuple[int, float]:
        rows = rows_by(delimiter)
        widths = Counter(len(cells) for _, cells in rows if len(cells) > 1)
        return _find_header(rows, hints)[1], max(widths.values(), default=0) / max(len(rows), 1)

    scores = {delimiter: fit(delimiter) for delimiter in DELIMITERS}
    if len({known for known, _ in scores.values()}) == 1 and scores[","][0]:
        return ",", False  # The header has one column, so a semicolon is part of the text.
    delimiter = max(scores, key=scores.__getitem__)
    rows = rows_by(delimiter, padded=False)
    index, known = _find_header(rows, hints)
    spaced = [cell.startswith(" ") for cell in rows[index][1]] if known else []
    return delimiter, len(spaced) > 1 and not spaced[0] and all(spaced[1:])


def read_xlsx(stream: io.BufferedReader, hints: Hints) -> Records:
    """Every visible sheet that has a header xtrain knows, or else the first."""
    from openpyxl import load_workbook

    for member in zipfile.ZipFile(stream).infolist():
        if "sharedStrings" in member.filename and member.file_size > MAX_SHARED_STRINGS:
            raise BadFileError("a workbook may hold 512 MiB of text. Save it as CSV.")
    book = load_workbook(stream, read_only=True, data_only=True)

    def rows(sheet: Any) -> Iterator[Cells]:
        sheet.reset_dimensions()  # Some programs write a wrong size, which would cut the sheet.
        for number, cells in enumerate(sheet.iter_rows(values_only=True), 1):
            yield number, [as_text(cell).replace("_x000D_", "") for cell in cells]

    sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    known = [s for s in sheets if _find_header(list(islice(rows(s), HEADER_WITHIN)), hints)[1]]
    for sheet in known or sheets[:1]:
        yield from _under_header(rows(sheet), hints)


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


def _find_header(rows: Sequence[Cells], hints: Hints) -> tuple[int, int]:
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


def _under_header(rows: Iterator[Cells], hints: Hints) -> Records:
    rows = (row for row in rows if any(cell.strip() for cell in row[1]))
    head = list(islice(rows, HEADER_WITHIN))
    if not head:
        return
    if hints.columns and all(name.isdecimal() for name in hints.columns):
        first = [*filter(None, map(column_name, head[0][1]))]
        if first != [*map(str, range(len(first)))]:  # as pandas names columns that have no name
            yield from chain(head[1:] if first and first[0] in KNOWN else head, rows)
            return
    index = _find_header(head, hints)[0]
    line, header = head[index][0], [cell.strip() for cell in head[index][1]]
    names = Counter(map(column_name, header))
    for name in (*sorted(KNOWN), *map(column_name, hints.columns)):
        if names[name] > 1:
            raise BadFileError(f"two columns are named {name}. Rename one of them.", line)
    for line, cells in chain(head[index + 1 :], rows):
        if [cell.strip() for cell in cells] == header:
            continue  # exports that were joined end to end
        if any(cell.strip() for cell in cells[len(header) :]):
            cause = f"it has {len(cells)} cells under {len(header)} columns (is a cell not quoted?)"
            yield line, BadRowError(cause)
        else:
            padded = chain(cells, [""] * len(header))
            yield line, {name: cell for name, cell in zip(header, padded, strict=False) if name}
