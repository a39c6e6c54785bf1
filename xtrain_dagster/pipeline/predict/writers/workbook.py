"""An Excel workbook, in which no text is computed, changed or cut."""

import math
import zipfile
from datetime import datetime
from itertools import zip_longest
from typing import IO, Any, BinaryIO

from openpyxl import Workbook
from openpyxl.cell import WriteOnlyCell
from openpyxl.writer.excel import ExcelWriter

from xtrain_dagster.pipeline.predict.writers.layout import (
    CHOICES,
    FURTHER_PART,
    add_controls,
    lay_out,
    styled,
)
from xtrain_dagster.pipeline.predict.writers.rows import Rows, text_of
from xtrain_dagster.stages.data.readers.escapes import escaped, is_formula, part_name
from xtrain_dagster.stages.data.readers.written import Shown

CELL_UNITS = 32_767
"""Of UTF-16. openpyxl cuts a longer text in silence, and counts its escapes."""
LONGEST_ESCAPE = 7
EXACT_BELOW = 10**15
"""Excel keeps 15 digits, so a longer id stays text."""
EPOCH = datetime(1980, 1, 1)
"""The earliest that a zip file knows. With today's date, the same rows would give other bytes."""


class _TimelessZip(zipfile.ZipFile):
    def open(self, name: Any, *arguments: Any, **options: Any) -> IO[bytes]:
        name.date_time, name.external_attr = EPOCH.timetuple()[:6], 0o600 << 16
        return super().open(name, *arguments, **options)


def write_xlsx(file: BinaryIO, rows: Rows) -> list[str]:
    most = _further_parts(rows)
    further = [(at, number) for at in sorted(most) for number in range(1, most[at] + 1)]
    book = Workbook(write_only=True)
    book.properties.created = book.properties.modified = EPOCH
    sheet = book.create_sheet(rows.title)
    sheet.freeze_panes = "A2"
    names = [*rows.names, *(part_name(rows.names[at], number + 1) for at, number in further)]
    columns = [rows.layout.get(name, FURTHER_PART) for name in names] if rows.layout else []
    lay_out(sheet, columns)
    sheet.append(styled(sheet, [_cell(sheet, name) for name in names], columns, is_header=True))
    lines = 1
    for values in rows.cells():
        for at, count in sorted(most.items()):
            first, *rest = _parts(text_of(values[at]))
            if rest:
                values[at] = first
            values.extend([*rest, *[""] * (count - len(rest))])
        sheet.append(styled(sheet, [_cell(sheet, value) for value in values], columns))
        lines += 1
    if columns:
        choices = book.create_sheet(CHOICES)
        for offered in zip_longest(*(column.choices for column in columns)):
            choices.append([_cell(choices, value) for value in offered])
        add_controls(sheet, choices, columns, lines)
    ExcelWriter(book, _TimelessZip(file, "w", zipfile.ZIP_DEFLATED)).save()
    return [
        f"A cell holds {CELL_UNITS:,} characters, so longer texts of {rows.names[at]} go on in the "
        f"column {part_name(rows.names[at], 2)}."
        for at in sorted(most)
    ]


def _further_parts(rows: Rows) -> dict[int, int]:
    """For each column with a text that no cell holds, the columns that the longest needs more."""
    most: dict[int, int] = {}
    for values in rows.cells():
        for at, value in enumerate(values):
            if (further := len(_parts(text_of(value))) - 1) > most.get(at, 0):
                most[at] = further
    return most


def _cell(sheet: Any, value: Any) -> Any:
    if isinstance(value, Shown):
        cell = WriteOnlyCell(sheet, value.value)
        cell.number_format = value.number_format
        return cell
    if isinstance(value, int | float) and abs(value) < EXACT_BELOW:
        return float(value) if isinstance(value, float) else value
    if not (text := text_of(value)):
        return None
    cell = WriteOnlyCell(sheet, escaped(text))
    cell.data_type = "s"  # openpyxl takes =1 for a formula, and #N/A for an error.
    if is_formula(text):
        cell.quotePrefix = True  # It stays text when someone edits it.
    return cell


def _parts(text: str) -> list[str]:
    parts = []
    while len(text) * LONGEST_ESCAPE > CELL_UNITS:
        size = min(len(text), CELL_UNITS)
        while (excess := len(escaped(text[:size]).encode("utf-16-le")) // 2 - CELL_UNITS) > 0:
            size -= math.ceil(excess / LONGEST_ESCAPE)
        parts.append(text[:size])
        text = text[size:]
    return [*parts, text] if text or not parts else parts
