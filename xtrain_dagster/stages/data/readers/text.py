"""Plain text and Markdown."""

import io

from xtrain_dagster.stages.data.readers.lines import read_lines
from xtrain_dagster.stages.data.readers.record import Hints, Records
from xtrain_dagster.stages.data.values import MAX_ROW_BYTES, too_large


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
