"""Plain text and Markdown."""

import io
import re
from itertools import chain, pairwise

from xtrain_dagster.stages.data.readers.lines import first_lines, read_lines
from xtrain_dagster.stages.data.readers.record import Hints, Records
from xtrain_dagster.stages.data.values import MAX_ROW_BYTES, too_large

SAMPLE_CHARACTERS = 1 << 18
NARROWEST_WRAP, WIDEST_WRAP = 55, 132
LINES_A_STRAY_BLANK = 50
SENTENCE_END = re.compile(r"[.!?…\u3002\uff01\uff1f\u061f\u0964][\"'”\u2019»)\]*_\u300d\u300f]*$")
CONTINUATION = re.compile(r"\s*([-*+•>|]\s|\d{1,3}[.)]\s|(A|Answer|Assistant):)")
"""An item of a list, a quotation, a table's row or an answer belongs to the line above it."""
FENCES = ("```", "~~~")


def read_text(stream: io.BufferedReader, hints: Hints, *, markdown: bool = False) -> Records:
    """A row for each paragraph. Markdown's code blocks stay whole, and headings join their text."""
    rest = read_lines(stream)
    head = first_lines(rest, SAMPLE_CHARACTERS)
    if hints.of_prompts and not (markdown or hints.whole_documents) and _is_a_list(head, hints):
        # A list of queries, which need not end as sentences do.
        numbered = enumerate(chain(head, rest), 1)
        yield from ((n, {"text": line.rstrip("\n")}) for n, line in numbered if line.strip())
        return
    by_line = _is_one_paragraph_a_line(head, markdown)
    lines: list[str] = []
    start = size = 0
    fenced = only_headings = False
    for number, line in enumerate(chain(head, rest), 1):
        is_break = not line.strip() or (by_line and not _continues(line, markdown))
        if lines and is_break and not (fenced or only_headings or hints.whole_documents):
            yield start, {"text": "".join(lines).rstrip()}
            lines = []
        if line.strip():
            if not lines:
                start, size, only_headings = number, 0, markdown
            only_headings = only_headings and line.startswith("#")
            if markdown and line.lstrip().startswith(FENCES):
                fenced = not fenced
        elif not lines:
            continue
        lines.append(line)
        if (size := size + len(line)) > MAX_ROW_BYTES + 1:
            raise too_large(start)
    if lines:
        yield start, {"text": "".join(lines).rstrip()}


def read_markdown(stream: io.BufferedReader, hints: Hints) -> Records:
    return read_text(stream, hints, markdown=True)


def _is_one_paragraph_a_line(head: list[str], markdown: bool) -> bool:
    """Hardly a blank line but under a title, and lines that end where sentences do.

    Wrapped prose, verse and code break their lines elsewhere.
    """
    if _has_paragraphs(head):
        return False
    openers = [line.strip() for line in _under_title(head) if not _continues(line, markdown)]
    whole = [line for line in openers if len(line) > WIDEST_WRAP or SENTENCE_END.search(line)]
    return len(whole) > 1 and sum(map(len, whole)) >= 0.75 * sum(map(len, openers))


def _is_a_list(head: list[str], hints: Hints) -> bool:
    if not _has_paragraphs(head):
        return True
    inner = [line.strip() for line, below in pairwise(head) if line.strip() and below.strip()]
    wrapped = [
        each for each in inner if len(each) >= NARROWEST_WRAP and not SENTENCE_END.search(each)
    ]
    return hints.one_line_rows and 2 * len(wrapped) <= len(inner)


def _has_paragraphs(head: list[str]) -> bool:
    lines = _under_title(head)
    return sum(not line.strip() for line in lines) > len(lines) // LINES_A_STRAY_BLANK


def _under_title(head: list[str]) -> list[str]:
    lines = "".join(head).strip().split("\n")
    return lines[2:] if len(lines) > 4 and not lines[1].strip() else lines


def _continues(line: str, markdown: bool) -> bool:
    return bool(CONTINUATION.match(line)) or (markdown and line.startswith((" ", "\t", *FENCES)))
