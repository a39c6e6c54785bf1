"""The text of a PDF, without its page numbers and its running headers and footers."""

import threading
from collections.abc import Callable
from contextlib import closing

import pypdfium2 as pdfium
from pypdfium2 import raw

from xtrain_dagster.base.numbers import first_few
from xtrain_dagster.stages.data.readers.documents.pdf_lines import Box, lines_of
from xtrain_dagster.stages.data.readers.documents.pdf_margins import (
    PdfLine,
    place_lines,
    without_running_lines,
)
from xtrain_dagster.stages.data.values import BadFileError

MOST_PAGES = 10_000
STAMP_CHARACTERS = 150
"""A scanned page may have this much text on it, from a stamp or the scanner."""
FILLED_IN = (raw.FPDF_ANNOT_FREETEXT, raw.FPDF_ANNOT_WIDGET)
_PDFIUM = threading.Lock()
"""pdfium is not thread-safe, even for two documents."""


def read_pdf(content: bytes, leave_out: Callable[[str], None]) -> str:
    try:
        with _PDFIUM, closing(pdfium.PdfDocument(content)) as document:
            if len(document) > MOST_PAGES:
                raise BadFileError(f"a PDF may have {MOST_PAGES:,} pages. Split it.")
            pages, pictured, filled = [], [], []
            for number, page in enumerate(document, 1):
                with closing(page):
                    pages.append(_lines(page))
                    pictured.append(_picture_share(page))
                    if _is_filled_in(page):
                        filled.append(str(number))
    except pdfium.PdfiumError as error:
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise BadFileError("the PDF is encrypted. Save it with no password.") from None
        raise BadFileError("cannot be read as a PDF; it may be damaged or cut short.") from None
    bodies = without_running_lines(pages, leave_out)
    scans = [str(at + 1) for at, body in enumerate(bodies) if _is_scan(body, pictured[at])]
    if scans and any(bodies):
        leave_out(f"pages with only pictures ({first_few(scans)})")
    if filled:
        leave_out(f"form fields and typed notes (page {first_few(filled)})")
    return "\n".join(line for body in bodies for line in body)


def _lines(page: pdfium.PdfPage) -> list[PdfLine]:
    with closing(page.get_textpage()) as characters:
        return place_lines([*lines_of(characters)], Box(*page.get_bbox()))


def _picture_share(page: pdfium.PdfPage) -> float | None:
    """How much of the page its images cover. None where it has no image and no drawing."""
    drawn = [*page.get_objects([raw.FPDF_PAGEOBJ_IMAGE, raw.FPDF_PAGEOBJ_PATH])]
    images = (Box(*each.get_bounds()) for each in drawn if each.type == raw.FPDF_PAGEOBJ_IMAGE)
    area = sum((each.right - each.left) * each.size for each in images)
    return area / max(page.get_width() * page.get_height(), 1) if drawn else None


def _is_scan(body: list[str], picture_share: float | None) -> bool:
    if picture_share is None:
        return False
    return not body or (picture_share > 0.5 and sum(map(len, body)) <= STAMP_CHARACTERS)


def _is_filled_in(page: pdfium.PdfPage) -> bool:
    kinds = set()
    for at in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, at)
        kinds.add(raw.FPDFAnnot_GetSubtype(annotation))
        raw.FPDFPage_CloseAnnot(annotation)
    return not kinds.isdisjoint(FILLED_IN)
