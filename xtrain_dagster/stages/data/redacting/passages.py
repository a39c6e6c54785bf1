"""A document may be cut in the middle of a value, and then neither half can be told for one."""

import re
from dataclasses import replace

from xtrain_dagster.personal_data.redactor import Redactor
from xtrain_dagster.stages.data.readers.record import Passage, Records

REACH = 12
"""The words on each side of a cut that are looked at. An IBAN has up to nine."""
LONG_WORD = 30
"""A longer one may be cut after a multiple of this."""


def uncut(records: Records, redactor: Redactor) -> Records:
    """With the rest of such a value moved to the passage in which it begins."""
    last: tuple[int, Passage] | None = None
    for line, record in records:
        if not isinstance(record, Passage):
            yield line, record
            continue
        if last:
            before, after = _moved(last[1].text, record.text, redactor)
            yield last[0], replace(last[1], text=before)
            record = replace(record, text=after)
        last = line, record
    if last:
        yield last


def _moved(before: str, after: str, redactor: Redactor) -> tuple[str, str]:
    words = before.split(" ")[-REACH:]
    gap = " " if len(words[-1]) % LONG_WORD else ""
    tail, ends = " ".join(words), [found.end() for found in re.finditer(r"\S+", after)][:REACH]
    head = after[: ends[-1]]
    whole = redactor.text(tail + gap + head)
    if whole == redactor.text(tail) + gap + redactor.text(head):
        return before, after
    for end in ends[:-1]:
        if whole == redactor.text(tail + gap + head[:end]) + redactor.text(head[end:]):
            return before + gap + after[:end], after[end:].strip()
    return before, after
