"""Excel workbooks, as their cells show."""

import io
import re
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime, time, timedelta
from decimal import Decimal
from itertools import islice
from typing import Any

from openpyxl.cell.text import Text
from openpyxl.reader.excel import ExcelReader
from openpyxl.styles.numbers import BUILTIN_FORMATS
from openpyxl.utils.cell import range_boundaries
from openpyxl.utils.datetime import from_excel
from openpyxl.xml.constants import SHARED_STRINGS, SHEET_MAIN_NS
from openpyxl.xml.functions import iterparse
from xlfmt import format_value

from xtrain_dagster.stages.data.readers.escapes import (
    is_predictions,
    unescaped,
    with_line_feeds,
)
from xtrain_dagster.stages.data.readers.header import HEADER_WITHIN, find_header
from xtrain_dagster.stages.data.readers.record import Hints, Records, split_names
from xtrain_dagster.stages.data.readers.suffixes import unreadable
from xtrain_dagster.stages.data.readers.tables import Faulty, under_header
from xtrain_dagster.stages.data.readers.written import Cells, Shown, parts_joined
from xtrain_dagster.stages.data.values import BadFileError, as_text, column_name

MAX_SHARED_STRINGS = 512 << 20
LOCAL_DATES = {14, 22, *range(27, 37), *range(50, 59)}
"""Built-in formats that each computer shows in its own way. They are read as ISO 8601."""
UNCOMPUTED = "is a formula whose result was not saved. Open the workbook in Excel and save it"


class _Reader(ExcelReader):
    def read_strings(self) -> None:
        """openpyxl's own drops each `x005F_`, which makes an escape of the text `_x000D_`."""
        if (part := self.package.find(SHARED_STRINGS)) is not None:
            with self.archive.open(part.PartName[1:]) as source:
                for _, element in iterparse(source):
                    if element.tag == f"{{{SHEET_MAIN_NS}}}si":
                        self.shared_strings.append(Text.from_tree(element).content)
                        element.clear()


def read_xlsx(stream: io.BufferedReader, hints: Hints) -> Records:
    archive = zipfile.ZipFile(stream)
    if not any(re.fullmatch(r"xl/[^/]*\.xml", name) for name in archive.namelist()):
        raise unreadable("a zip archive, or a document other than an .xlsx workbook")
    is_stale = False
    for member in archive.infolist():
        if "sharedStrings" in member.filename and member.file_size > MAX_SHARED_STRINGS:
            raise BadFileError("a workbook may hold 512 MiB of text. Save it as CSV.")
        if member.filename == "xl/workbook.xml":
            is_stale = b'fullCalcOnLoad="1"' in archive.open(member).read(1 << 20)
    reader = _Reader(stream, read_only=True, data_only=True)
    reader.read()
    heads = {sheet: list(islice(_rows(sheet), HEADER_WITHIN)) for sheet in reader.wb.worksheets}
    for sheet in _chosen({sheet: head for sheet, head in heads.items() if head}, hints):
        header = heads[sheet][find_header(heads[sheet], hints)[0]][0]
        merged, uncomputed = _layout(sheet, is_stale)
        below = [each for each in merged if each[0] > header or hints.by_position]
        is_own = not hints.keeps_escapes and is_predictions(heads[sheet][0][1])
        rows = _rows(sheet, uncomputed, keeps_all=hints.keeps_all, keeps_returns=is_own)
        rows = _filled_down(rows, below)
        yield from under_header(parts_joined(rows) if is_own else rows, hints)


def _chosen(heads: dict[Any, list[Cells]], hints: Hints) -> list[Any]:
    """The sheet that is named as the split; or those with a known header; or else the first."""
    visible = [sheet for sheet in heads if sheet.sheet_state == "visible"]
    named = [sheet for sheet in visible if column_name(sheet.title) in split_names(hints)]
    if hints.part is not None:
        if not named:
            titles = ", ".join(repr(sheet.title) for sheet in visible) or "none"
            raise BadFileError(f"it has no sheet {hints.part!r} with rows. Its sheets: {titles}.")
        return [sheet for sheet in named if sheet.title == hints.part] or named
    known = {sheet: find_header(heads[sheet], hints)[1] for sheet in visible}
    # One known word may be a note's, where another sheet has a whole header.
    enough = 2 if max(known.values(), default=0) > 1 else 1
    chosen = named or [sheet for sheet in visible if known[sheet] >= enough] or visible[:1]
    for sheet in (each for each in heads if each not in chosen):
        why = f"the split is {hints.split}" if named else "it lacks the columns"
        hints.leave_out(f"the sheet {sheet.title!r} ({why if sheet in visible else 'hidden'})")
    return chosen


def _layout(sheet: Any, is_stale: bool) -> tuple[list[tuple[int, int, int]], dict[str, str]]:
    """What openpyxl's stream omits: each merge's top, bottom and column, and formulas by cell."""
    merged, uncomputed = [], {}
    with sheet._get_source() as source:
        for _, element in iterparse(source):
            space, _, tag = element.tag.rpartition("}")
            if tag == "mergeCell":
                column, top, _, bottom = range_boundaries(element.get("ref", ""))
                merged.append((top or 1, bottom or 1, (column or 1) - 1))
            elif tag == "c" and (formula := element.findtext(space + "}f")) is not None:
                result = element.findtext(space + "}v")
                is_blank = result is None or (not result and element.get("t") != "str")
                # XlsxWriter saves 0 for every formula, and asks Excel to compute them.
                if is_blank or (is_stale and result == "0"):
                    uncomputed[element.get("r")] = f"={formula}"
            elif tag == "row":
                element.clear()
    return merged, uncomputed


def _rows(
    sheet: Any,
    uncomputed: dict[str, str] | None = None,
    *,
    keeps_all: bool = False,
    keeps_returns: bool = False,
) -> Iterator[Cells]:
    def text_of(cell: Any) -> str:
        if uncomputed and (formula := uncomputed.get(getattr(cell, "coordinate", ""))):
            return Faulty(formula, f"{sheet.title}!{cell.coordinate} {UNCOMPUTED}")
        if cell.data_type == "e" and cell.value:
            return Faulty(cell.value, f"{sheet.title}!{cell.coordinate} shows {cell.value}")
        text = _shown(cell, sheet.parent.epoch)
        if keeps_all and not isinstance(cell.value, str | None):
            return Shown(text, cell.value, cell.number_format)
        return text if keeps_all or keeps_returns else with_line_feeds(text)

    sheet.reset_dimensions()  # Some programs write a wrong size, which would cut the sheet.
    for number, cells in enumerate(sheet.iter_rows(), 1):
        if any(texts := [*map(text_of, cells)]):
            yield number, texts
        elif keeps_all:
            yield number, []


def _filled_down(rows: Iterator[Cells], merged: list[tuple[int, int, int]]) -> Iterator[Cells]:
    """A cell that is merged over several rows shows its value beside each of them."""
    waiting, held = sorted(merged, reverse=True), {}
    for line, cells in rows:
        texts = list(cells)
        while waiting and waiting[-1][0] <= line:
            top, bottom, column = waiting.pop()
            if top == line and column < len(texts):
                held[column] = (bottom, texts[column])
        for column, (bottom, text) in held.items():
            if line <= bottom:
                texts += [""] * (column + 1 - len(texts))
                texts[column] = text
        yield line, texts


def _shown(cell: Any, epoch: Any) -> str:
    if (value := cell.value) is None:
        return ""
    if isinstance(value, str):
        text = unescaped(value)
        adds_words = re.search(r'"[^;]*@|@[^;]*"', cell.number_format)
        return str(format_value(text, cell.number_format)) if adds_words else text
    if isinstance(value, bool):
        return str(value).upper()
    if cell.style_array.numFmtId in LOCAL_DATES:
        return as_text(from_excel(value, epoch) if isinstance(value, int | float) else value)
    code = cell.number_format
    if isinstance(value, timedelta):
        value /= timedelta(days=1)
    if isinstance(value, datetime | time) and "s" not in code.lower():
        value = value.replace(second=0, microsecond=0)  # Excel cuts them off, and xlfmt rounds.
    if code == BUILTIN_FORMATS[44]:  # openpyxl's copy of Accounting lacks its semicolons.
        code = code.replace(")_(", ");_(")
    if code.lower() not in ("general", "@"):
        with suppress(ArithmeticError):  # Too many digits for the format, which shows as ####.
            return str(format_value(value, code)).strip()
    if not isinstance(value, float):
        return as_text(value)
    # All 15 digits that Excel keeps, since how many it draws depends on the column's width.
    digits = f"{value:.15G}"
    return f"{Decimal(digits):f}" if 1e-9 <= abs(value) < 1e21 else digits
