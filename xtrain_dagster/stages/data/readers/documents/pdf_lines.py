"""The lines of a PDF's page, going by where its characters lie.

pdfium's own guesses fail in narrow columns: it breaks lines inside words, and joins others.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

import pypdfium2 as pdfium
from pypdfium2 import raw

PIECE = re.compile("[^\\s\ufffe\x02]+[\ufffe\x02]?|[\ufffe\x02]")
HYPHENS = str.maketrans("\ufffe\x02", "--")
"""pdfium puts one of these in the place of a hyphen and the line break after it."""
KERNING, SPACE = -0.3, 0.1
"""Of a character's height. Two that lie this far apart, or between, belong to one word."""


class Box(NamedTuple):
    left: float
    bottom: float
    right: float
    top: float


def lines_of(characters: pdfium.PdfTextPage) -> Iterator[tuple[str, int]]:
    """Each with the height at which it stands."""
    line, height, before = "", 0, None
    for text, first, last in _pieces(characters):
        box = Box(*characters.get_charbox(first, loose=True))
        if before is None or not _are_level(before, box):
            if line:
                yield line, height
            line, height = "", round(box.bottom)
        elif not (_touch(before, box) and raw.FPDFText_IsGenerated(characters, first - 1)):
            line += " "
        line += text.translate(HYPHENS)
        before = Box(*characters.get_charbox(last, loose=True))
    if line:
        yield line, height


def _pieces(characters: pdfium.PdfTextPage) -> Iterator[tuple[str, int, int]]:
    """What lies between white space, with the numbers of its first and its last character."""
    text, read, end = characters.get_text_range(errors="replace"), 0, 0
    for piece in PIECE.finditer(text):
        start = end + piece.start() - read
        read, end = piece.end(), start + len(piece[0].encode("utf-16-le")) // 2
        first = raw.FPDFText_GetCharIndexFromTextIndex(characters, start)
        last = raw.FPDFText_GetCharIndexFromTextIndex(characters, end - 1)
        yield piece[0], max(first, 0), max(first, last, 0)


def _are_level(a: Box, b: Box) -> bool:
    shared = min(a.top, b.top) - max(a.bottom, b.bottom)
    return shared >= min(a.top - a.bottom, b.top - b.bottom) / 2


def _touch(a: Box, b: Box) -> bool:
    size = max(a.top - a.bottom, b.top - b.bottom)
    return KERNING * size < b.left - a.right < SPACE * size
