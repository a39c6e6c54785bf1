"""The text of a PDF, without its page numbers and its running headers and footers."""

import re
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import NamedTuple

import pypdfium2 as pdfium
from pypdfium2 import raw

from xtrain_dagster.base.numbers import first_few
from xtrain_dagster.stages.data.readers.documents.pdf_lines import lines_of
from xtrain_dagster.stages.data.values import BadFileError

MOST_PAGES = 10_000
MARGIN, MARGIN_LINES = 0.15, 2
"""Running lines lie within this share of the page's top or bottom, and among its outermost."""
RUNNING_SHARE = 0.3
"""Of the pages. Left and right ones may have their own."""
COUNTING_PAGES = 3
"""Enough for a line that counts them, since each chapter may have its own."""
PAGE_NUMBER = re.compile(r"(?i)(?:page|p\.)?[\s\-–—]*(\d{1,5})[\s\-–—]*(?:(?:of|/)\s*\d+)?")
_PDFIUM = threading.Lock()
"""pdfium is not thread-safe, even for two documents."""


class PdfLine(NamedTuple):
    text: str
    height: int
    """Above the page's foot, in points."""
    is_outer: bool = False


def read_pdf(content: bytes, leave_out: Callable[[str], None]) -> str:
    try:
        with _PDFIUM, closing(pdfium.PdfDocument(content)) as document:
            if len(document) > MOST_PAGES:
                raise BadFileError(f"a PDF may have {MOST_PAGES:,} pages. Split it.")
            pages, pictured = [], []
            for page in document:
                with closing(page):
                    pages.append(_lines(page))
                    pictured.append(any(page.get_objects([raw.FPDF_PAGEOBJ_IMAGE])))
    except pdfium.PdfiumError as error:
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise BadFileError("the PDF is encrypted. Save it with no password.") from None
        raise BadFileError("cannot be read as a PDF; it may be damaged or cut short.") from None
    bodies = _without_running_lines(pages)
    scans = [str(at + 1) for at, body in enumerate(bodies) if pictured[at] and not body]
    if scans and any(bodies):
        leave_out(f"pages with only pictures ({first_few(scans)})")
    return "\n".join(line for body in bodies for line in body)


def _lines(page: pdfium.PdfPage) -> list[PdfLine]:
    with closing(page.get_textpage()) as characters:
        lines = [PdfLine(text, height) for text, height in lines_of(characters)]
    _, bottom, _, top = page.get_bbox()
    margin, heights = MARGIN * (top - bottom), sorted({each.height for each in lines})
    outer = {each for each in heights[:MARGIN_LINES] if each < bottom + margin}
    outer |= {each for each in heights[-MARGIN_LINES:] if each > top - margin}
    return [each._replace(is_outer=each.height in outer) for each in lines]


def _without_running_lines(pages: list[list[PdfLine]]) -> list[list[str]]:
    seen = Counter(
        form
        for number, lines in enumerate(pages, 1)
        for form in {form for line in lines if line.is_outer for form in _forms(line, number)}
    )
    least = max(2, RUNNING_SHARE * len(pages))

    def is_running(line: PdfLine, number: int) -> bool:
        if not line.is_outer:
            return False
        if (alone := PAGE_NUMBER.fullmatch(line.text)) and int(alone[1]) == number:
            return True
        whole, *counting = (seen[form] for form in _forms(line, number))
        return whole >= least or max(counting, default=0) >= min(least, COUNTING_PAGES)

    return [
        [line.text for line in lines if not is_running(line, number)]
        for number, lines in enumerate(pages, 1)
    ]


def _forms(line: PdfLine, page: int) -> Iterator[tuple[object, ...]]:
    """What a line shares with itself on other pages: all, or all but a number that counts them."""
    yield line.height, line.text
    if line.text.endswith("."):  # A sentence with a figure in it.
        return
    for number in re.finditer(r"\d{1,5}", line.text):
        before, after = line.text[: number.start()], line.text[number.end() :]
        yield line.height, before, int(number[0]) - page, after
