"""A document as its passages, going by its first bytes and then by its name."""

import re
from collections.abc import Callable
from typing import IO

from xtrain_dagster.stages.data.readers.documents.passages import split_passages
from xtrain_dagster.stages.data.readers.documents.running_text import running_text, title_of
from xtrain_dagster.stages.data.readers.record import Passage
from xtrain_dagster.stages.data.readers.suffixes import (
    DOCUMENTS,
    OTHER_DOCUMENTS,
    SAVE_AS,
    type_suffix,
)
from xtrain_dagster.stages.data.values import BadFileError

MOST_BYTES = 512 << 20
MOST_CHARACTERS = 10_000_000
OLD_OR_ENCRYPTED = b"\xd0\xcf\x11\xe0"


def read_passages(
    stream: IO[bytes], name: str, leave_out: Callable[[str], None] = lambda part: None
) -> list[Passage]:
    """Raises BadFileError. `leave_out` hears of what holds no text, such as a scanned page."""
    content = stream.read(MOST_BYTES + 1)
    if len(content) > MOST_BYTES:
        raise BadFileError(f"a document may take {MOST_BYTES >> 20} MiB. Split or remove it.")
    text = DOCUMENTS[_type_of(content[:1024], name)](content, leave_out) if content else ""
    if len(text) > MOST_CHARACTERS:
        raise BadFileError(f"a document may hold {MOST_CHARACTERS:,} characters. Split it.")
    passages, title = split_passages(running_text(text)), title_of(text)
    if not passages:
        leave_out("an empty or scanned document")
    return [Passage(each, title) for each in passages]


def _type_of(head: bytes, name: str) -> str:
    suffix = type_suffix(name)
    if head.startswith(b"version https://git-lfs"):
        raise BadFileError("a Git LFS pointer, not the document. Run: git lfs pull")
    if head.startswith(OLD_OR_ENCRYPTED):
        raise BadFileError(f"an old or encrypted Word file. {SAVE_AS}, with no password.")
    if head.startswith(b"%PDF-"):
        return ".pdf"
    if head.startswith(b"{\\rtf") or suffix in OTHER_DOCUMENTS:
        raise BadFileError(f"xtrain does not read this type of document. {SAVE_AS}.")
    if head.startswith(b"PK\x03\x04"):
        return ".docx"
    if suffix in DOCUMENTS:
        return suffix
    return ".html" if re.search(rb"(?i)<(!doctype html|html)\b", head) else ".txt"
