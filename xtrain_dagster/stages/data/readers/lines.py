"""UTF-8 text with any line ending, never more than one row's worth at a time."""

import io
import re
from collections.abc import Iterator
from typing import IO

from xtrain_dagster.stages.data.values import MAX_ROW_BYTES, too_large

FENCE = re.compile(r"```\w*")
"""Around rows that were copied from a chat."""


def open_text(stream: io.BufferedReader, newline: str | None = None) -> IO[str]:
    """Damaged bytes become escapes, which cost the row that holds them."""
    return io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape", newline)


def read_lines(stream: io.BufferedReader, newline: str | None = None) -> Iterator[str]:
    text, number = open_text(stream, newline), 0
    while line := text.readline(MAX_ROW_BYTES + 2):
        number += 1
        if len(line) > MAX_ROW_BYTES + 1:
            raise too_large(number)
        # Files that were joined end to end keep each one's byte order mark.
        yield line.lstrip("\ufeff").removesuffix("\x1a")


def first_lines(lines: Iterator[str], characters: int) -> list[str]:
    """Takes whole lines from the front, until they hold that much."""
    head, size = [], 0
    while size < characters and (line := next(lines, None)) is not None:
        head.append(line)
        size += len(line)
    return head
