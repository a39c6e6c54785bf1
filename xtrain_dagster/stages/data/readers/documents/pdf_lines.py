"""The lines of a PDF's page, going by where its characters lie.

pdfium's own guesses fail in narrow columns: it breaks lines inside words, and joins others.
"""

import ctypes
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import pypdfium2 as pdfium
from pypdfium2 import raw

from xtrain_dagster.stages.data.readers.documents.running_text import RAISED

PIECE = re.compile("[^\\s\ufffe\x02]+[\ufffe\x02]?|[\ufffe\x02]")
HYPHENS = str.maketrans("\ufffe\x02", "--")
"""pdfium puts one of these in the place of a hyphen and the line break after it."""
KERNING, SPACE = -0.3, 0.1
"""Of a character's height. Two that lie this far apart, or between, belong to one word."""
RISE = 0.2
"""Of its height. A smaller character that stands this much higher is a superscript."""


class Box(NamedTuple):
    left: float
    bottom: float
    right: float
    top: float

    @property
    def size(self) -> float:
        return self.top - self.bottom

    def turned(self, quarters: int) -> "Box":
        """To the left, about the page's origin."""
        box = self
        for _ in range(quarters):
            box = Box(-box.top, box.left, -box.bottom, box.right)
        return box


class DrawnLine(NamedTuple):
    text: str
    box: Box
    """Of its first character, on the page as it is turned to read it."""
    turns: int


def lines_of(characters: pdfium.PdfTextPage) -> Iterator[DrawnLine]:
    words: list[str] = []
    opening, before = DrawnLine("", Box(0, 0, 0, 0), 0), 0
    for text, first, last in _pieces(characters):
        turns = round(raw.FPDFText_GetCharAngle(characters, first) / (math.pi / 2)) % 4
        box, previous = _box(characters, first, turns), _box(characters, before, turns)
        if not words or turns != opening.turns or not _are_level(previous, box):
            if words:
                yield opening._replace(text="".join(words))
            words, opening, before = [], DrawnLine("", box, turns), first
        elif not (_touch(previous, box) and raw.FPDFText_IsGenerated(characters, first - 1)):
            words.append(" ")
        marked = list(text.translate(HYPHENS))
        for at in (found.start() for found in RAISED.finditer(text)):
            if _is_raised(characters, first + at, first + at - 1 if at else before, turns):
                marked[at] = f"^{marked[at]}"
        words.append("".join(marked))
        before = last
    if words:
        yield opening._replace(text="".join(words))


def _box(characters: pdfium.PdfTextPage, at: int, turns: int) -> Box:
    return Box(*characters.get_charbox(at, loose=True)).turned(turns)


def _is_raised(characters: pdfium.PdfTextPage, at: int, before: int, turns: int) -> bool:
    rise = _baseline(characters, at, turns) - _baseline(characters, before, turns)
    if rise <= 0 or at >= characters.count_chars():
        return False
    size = _box(characters, at, turns).size
    return rise > RISE * size and size < _box(characters, before, turns).size


def _baseline(characters: pdfium.PdfTextPage, at: int, turns: int) -> float:
    x, y = ctypes.c_double(), ctypes.c_double()
    raw.FPDFText_GetCharOrigin(characters, at, x, y)
    return Box(x.value, y.value, x.value, y.value).turned(turns).bottom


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
    return shared >= min(a.size, b.size) / 2


def _touch(a: Box, b: Box) -> bool:
    size = max(a.size, b.size)
    return KERNING * size < b.left - a.right < SPACE * size
