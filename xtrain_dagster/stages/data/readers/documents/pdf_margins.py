"""Page numbers, and running headers and footers. In doubt, a line is part of the text."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import pairwise
from statistics import median_low
from typing import NamedTuple

from xtrain_dagster.stages.data.readers.documents.pdf_lines import Box, DrawnLine

MARGIN, MARGIN_LINES = 0.15, 2
"""Running lines lie within this share of the page's top or bottom, and among its outermost."""
GAP_PITCHES, GAP_SIZES = 1.3, 2
"""They lie farther from the text than this many of its line pitches, or of its letters' sizes."""
HEADING_SIZE = 1.15
RUNNING_SHARE = 0.3
"""Of the pages. Left and right ones may have their own."""
LEAST_PAGES = 3
"""Enough for a line that counts them, since each chapter may have its own."""
PAGE_NUMBER = re.compile(r"(?i)(?:page|p\.)?[\s\-–—]*(\d{1,5})[\s\-–—]*(?:(?:of|/)\s*\d+)?")
NUMBERED_HEADING = re.compile(r"(?i)(?!page )[^\W\d]+ \d+:?")


class PdfLine(NamedTuple):
    text: str
    height: int
    may_run: bool
    is_heading: bool
    """Such as "Step 3", which may well be on page 3."""


def place_lines(lines: list[DrawnLine], page: Box) -> list[PdfLine]:
    placed = {
        turns: _placed([each for each in lines if each.turns == turns], page.turned(turns))
        for turns in {each.turns for each in lines}
    }
    return [next(placed[each.turns]) for each in lines]


def _placed(lines: list[DrawnLine], page: Box) -> Iterator[PdfLine]:
    heights, margin = sorted({round(each.box.bottom) for each in lines}), MARGIN * page.size
    size = median_low(each.box.size for each in lines)
    pitch = median_low([b - a for a, b in pairwise(heights)] or [0])
    gap = min(GAP_PITCHES * pitch, GAP_SIZES * size)
    foot = {each for each in heights[:MARGIN_LINES] if each < page.bottom + margin}
    top = {each for each in heights[-MARGIN_LINES:] if each > page.top - margin}
    apart = _before_gap(heights, foot, gap) + _before_gap(heights[::-1], top, gap)
    for text, box, _ in lines:
        height = round(box.bottom)
        may_run = height in (foot | top if PAGE_NUMBER.fullmatch(text) else apart)
        is_title = box.size > HEADING_SIZE * size or bool(NUMBERED_HEADING.fullmatch(text))
        yield PdfLine(text, height, may_run, is_title and height in top)


def _before_gap(heights: list[int], outer: set[int], gap: float) -> list[int]:
    """`heights` go from the page's edge inwards."""
    steps = enumerate(pairwise(heights[: MARGIN_LINES + 1]), 1)
    ends = [at for at, (a, b) in steps if a in outer and abs(a - b) > gap]
    return heights[: max(ends, default=0)]


def without_running_lines(
    pages: list[list[PdfLine]], leave_out: Callable[[str], None]
) -> list[list[str]]:
    seen = Counter(
        form
        for number, lines in enumerate(pages, 1)
        for form in {form for line in lines if line.may_run for form in _forms(line, number)}
    )
    least = 2 if len(pages) < LEAST_PAGES else max(LEAST_PAGES, RUNNING_SHARE * len(pages))

    def is_running(line: PdfLine, number: int) -> bool:
        if not line.may_run:
            return False
        if (alone := PAGE_NUMBER.fullmatch(line.text)) and int(alone[1]) == number:
            return True
        whole, *counting = (seen[form] for form in _forms(line, number))
        return whole >= least or max(counting, default=0) >= min(least, LEAST_PAGES)

    bodies: list[list[str]] = [[] for _ in pages]
    worded = 0
    for number, lines in enumerate(pages, 1):
        for line in lines:
            if not is_running(line, number):
                bodies[number - 1].append(line.text)
            elif not PAGE_NUMBER.fullmatch(line.text):
                worded += 1
    if worded:
        leave_out(f"{worded:,} lines that recur as headers or footers")
    return bodies


def _forms(line: PdfLine, page: int) -> Iterator[tuple[object, ...]]:
    """What a line shares with itself on other pages: all, or all but a number that counts them."""
    yield line.height, line.text
    if line.is_heading or line.text.endswith("."):  # Or a sentence with a figure in it.
        return
    for number in re.finditer(r"\d{1,5}", line.text):
        before, after = line.text[: number.start()], line.text[number.end() :]
        yield line.height, before, int(number[0]) - page, after
