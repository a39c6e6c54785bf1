"""UTF-8 text with any line ending: its lines, and the rows of plain text and Markdown."""

import io
import re
from collections.abc import Iterator
from typing import IO

from xtrain_dagster.stages.data.readers.record import Hints, Records
from xtrain_dagster.stages.data.values import MAX_ROW_BYTES, too_large

FENCE = re.compile(r"```\w*")
"""Around rows that were copied from a chat."""


def open_text(stream: io.BufferedReader) -> IO[str]:
    """Damaged bytes become escapes, which cost the row that holds them."""
    return io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape")


def read_lines(stream: io.BufferedReader) -> Iterator[str]:
    """Never more than one row's worth at a time."""
    text, number = open_text(stream), 0
    while line := text.readline(MAX_ROW_BYTES + 2):
        number += 1
        if len(line) > MAX_ROW_BYTES + 1:
            raise too_large(number)
        # Files that were joined end to end keep each one's byte order mark.
        yield line.lstrip("\ufeff").removesuffix("\x1a")


def read_text(stream: io.BufferedReader, hints: Hints, *, markdown: bool = False) -> Records:
    """A row for each paragraph. Markdown's code blocks stay whole, and headings join their text."""
    lines: list[str] = []
    start = size = 0
    fenced = only_headings = False
    for number, line in enumerate(read_lines(stream), 1):
        if line.strip():
            if not lines:
                start, size, only_headings = number, 0, markdown
            only_headings = only_headings and line.startswith("#")
            if markdown and line.lstrip().startswith(("```", "~~~")):
                fenced = not fenced
        elif not lines:
            continue
        elif not (fenced or only_headings or hints.whole_documents):
            yield start, {"text": "".join(lines).rstrip()}
            lines = []
            continue
        lines.append(line)
        if (size := size + len(line)) > MAX_ROW_BYTES + 1:
            raise too_large(start)
    if lines:
        yield start, {"text": "".join(lines).rstrip()}


def read_markdown(stream: io.BufferedReader, hints: Hints) -> Records:
    return read_text(stream, hints, markdown=True)
