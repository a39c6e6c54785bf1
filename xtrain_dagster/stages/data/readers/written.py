"""A table's rows with nothing left out, for whoever writes them out again."""

from collections.abc import Iterator, Sequence
from typing import Any

from xtrain_dagster.stages.data.readers.escapes import PART, is_predictions, with_line_feeds
from xtrain_dagster.stages.data.readers.record import Written

Cells = tuple[int, Sequence[Any]]


class Shown(str):
    """A workbook's number or date: the text that its cell shows, and what the cell holds."""

    value: Any
    number_format: str

    def __new__(cls, text: str, value: Any = None, number_format: str = "") -> "Shown":
        cell = super().__new__(cls, text)
        cell.value, cell.number_format = value, number_format
        return cell


def with_blank_rows(rows: Iterator[Cells], width: int) -> Iterator[Cells]:
    """An empty line is a row only between those of a table with one column."""
    first_empty = None
    for line, cells in rows:
        if not cells:
            first_empty = first_empty or line
            continue
        if first_empty and width == 1:
            yield from ((empty, [""]) for empty in range(first_empty, line))
        first_empty = None
        yield line, cells


def written_row(header: Sequence[str], cells: Sequence[str], record: Any) -> Written:
    """A cell whose column has no name, or an earlier one's, gets a name from its position."""
    values: dict[str, Any] = {}
    for at, cell in enumerate(cells):
        name = header[at] if at < len(header) else ""
        if not name and not cell and not any(header[at:]):
            continue
        if name in values or (at and not name):  # pandas leaves the first without a name.
            name = f"{name} (column {at + 1})" if name else f"column {at + 1}"
        values[name] = cell
    if isinstance(record, list):
        record = [*map(with_line_feeds, record)]
    elif isinstance(record, dict) and not is_predictions(header):
        record = {name: with_line_feeds(cell) for name, cell in record.items()}
    return Written(values, record)


def parts_joined(rows: Iterator[Cells]) -> Iterator[Cells]:
    """A text that was too long for one cell of a workbook goes on in the last columns."""
    line, header = next(row for row in rows if row[1])
    parts = further_parts(header)
    yield line, [name for at, name in enumerate(header) if at not in parts]
    for line, cells in rows:
        yield line, [*with_parts(cells, parts).values()]


def further_parts(header: Sequence[str]) -> dict[int, int]:
    """The position of each, in the text's order, with that of the column where the text begins."""
    found = {at: part for at, name in enumerate(header) if (part := PART.fullmatch(name))}
    order = sorted(found, key=lambda at: (len(header[at]), header[at]))
    return {at: header.index(found[at][1]) for at in order if found[at][1] in header}


def with_parts(cells: Sequence[Any], parts: dict[int, int]) -> dict[int, Any]:
    """The other cells by their position, each with its whole text."""
    joined = {at: cell for at, cell in enumerate(cells) if at not in parts}
    for at, first in parts.items():
        if at < len(cells) and cells[at]:
            joined[first] = f"{joined.get(first) or ''}{cells[at]}"
    return joined
