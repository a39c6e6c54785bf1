"""The looks of a workbook that people fill in: widths, a bold header, a filter and drop-downs."""

from collections.abc import Sequence
from typing import Any

from openpyxl.cell import Cell, WriteOnlyCell
from openpyxl.styles import Alignment, Font
from openpyxl.utils import get_column_letter
from openpyxl.worksheet.datavalidation import DataValidation

from xtrain_dagster.pipeline.predict.writers.rows import Column

CHOICES = "choices"
"""A hidden sheet. A list in the drop-down itself may hold no comma, and only 255 characters."""
FURTHER_PART = Column(12, wraps=False)


def lay_out(sheet: Any, columns: Sequence[Column]) -> None:
    """Call it before the first row is written."""
    for number, column in enumerate(columns, 1):
        sheet.column_dimensions[get_column_letter(number)].width = column.width


def styled(
    sheet: Any, values: list[Any], columns: Sequence[Column], *, is_header: bool = False
) -> list[Any]:
    if not columns:
        return values
    cells = [each if isinstance(each, Cell) else WriteOnlyCell(sheet, each) for each in values]
    for cell, column in zip(cells, columns, strict=True):
        if is_header:
            cell.font = Font(name="Calibri", size=11, bold=True)
            continue
        cell.number_format = column.number_format
        cell.alignment = Alignment(None if column.wraps else "fill", "top", wrap_text=column.wraps)
    return cells


def add_controls(sheet: Any, choices: Any, columns: Sequence[Column], lines: int) -> None:
    """`choices` has each column's in the column of the same letter."""
    choices.sheet_state = "hidden"
    sheet.auto_filter.ref = f"A1:{get_column_letter(len(columns))}{lines}"
    for number, column in enumerate(columns, 1):
        if column.choices:
            letter = get_column_letter(number)
            offered = f"{CHOICES}!${letter}$1:${letter}${len(column.choices)}"
            drop_down = DataValidation("list", offered, allow_blank=True)
            drop_down.add(f"{letter}2:{letter}{max(lines, 2)}")
            sheet.data_validations.append(drop_down)
