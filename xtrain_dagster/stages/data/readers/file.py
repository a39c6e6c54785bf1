"""Any supported file as records, going by its first bytes and then by its name."""

import gzip
import io
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any
from xml.etree.ElementTree import ParseError

import pyarrow as pa

from xtrain_dagster.base.charsets import NotTextError, as_utf8
from xtrain_dagster.base.errors import cause_of
from xtrain_dagster.stages.data.columns import KNOWN
from xtrain_dagster.stages.data.readers.documents.file import read_passages
from xtrain_dagster.stages.data.readers.record import QUESTION, Hints, Records
from xtrain_dagster.stages.data.readers.suffixes import (
    BINARY_SUFFIXES,
    PROSE,
    READERS,
    is_table,
    type_suffix,
    unreadable,
)
from xtrain_dagster.stages.data.values import BadFileError, column_name

BUFFER = 1 << 17
BINARY = {
    b"PAR1": ".parquet",
    b"ARROW1": ".arrow",
    b"\xff\xff\xff\xff": ".arrow",
    b"PK\x03\x04": ".xlsx",
}
OTHER_TYPES = {
    b"\xd0\xcf\x11\xe0": "an old or encrypted Excel or Word file",
    b"SQLite format 3\0": "an SQLite database",
    b"%PDF-": "a PDF document",
    b"{\\rtf": "an RTF document",
}
WITH_PARTS = (".xlsx", ".json", ".jsonl", ".ndjson")
MARKUP = (".html", ".htm", ".xml", ".yaml", ".yml", ".toml", ".sql", ".xls", ".fods")
"""As paragraphs, their syntax would be trained on."""
PAGE = re.compile(r"<(!doctype html|html|\?xml)\b", re.IGNORECASE)
DAMAGE = (
    OSError,
    EOFError,
    ValueError,
    OverflowError,
    NotImplementedError,  # a zip file whose header names no known method
    LookupError,  # a workbook that lacks one of its parts
    ParseError,
    zlib.error,
    zipfile.BadZipFile,
    pa.ArrowException,
)


def read_records(raw: Any, name: str, hints: Hints) -> Records:
    """`raw` is the file, opened for reading bytes."""
    with ExitStack() as stack:
        try:
            stream = io.BufferedReader(raw, BUFFER)
            compressed = stream.peek(4).startswith((b"\x1f\x8b", b"\x28\xb5\x2f\xfd"))
            if compressed:
                stream = io.BufferedReader(_decompressed(stream), BUFFER)
            if hints.passages and not is_table(name):
                yield from enumerate(read_passages(stream, name, hints.leave_out), 1)
                return
            suffix = _binary_type(stream.peek(4096), name)
            if suffix is None:
                stream = io.BufferedReader(_Blocks(as_utf8(stream)), BUFFER)
                suffix = _text_type(stream.peek(4096)[:4096], name, hints)
            elif compressed:  # These are read out of order.
                spool: Any = stack.enter_context(tempfile.TemporaryFile(buffering=0))
                shutil.copyfileobj(stream, spool)
                spool.seek(0)
                stream = io.BufferedReader(spool, BUFFER)
            if hints.part is not None and suffix not in WITH_PARTS:
                raise BadFileError(f"it has no sheets or splits, so none named {hints.part}.")
            hints.read_as(suffix)
            yield from READERS[suffix](stream, hints)
        except NotTextError:
            raise unreadable("not a text file") from None
        except DAMAGE as error:
            cause = cause_of(error)
            raise BadFileError(f"cannot be read; it may be damaged or cut short: {cause}") from None


def _decompressed(stream: io.BufferedReader) -> Any:
    if stream.peek(2).startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=stream)
    # Arrow's reader notices a stream that was cut short.
    unpacked = pa.CompressedInputStream(stream, "zstd")
    return _Blocks(iter(lambda: unpacked.read(BUFFER), b""))


class _Blocks(io.RawIOBase):
    """Blocks of bytes as a file."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self.blocks, self.block = filter(None, blocks), io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if size := self.block.readinto(buffer):
            return size
        self.block = io.BytesIO(next(self.blocks, b""))
        return self.block.readinto(buffer)


def _binary_type(head: bytes, name: str) -> str | None:
    for magic, suffix in BINARY.items():
        if head.startswith(magic):
            return suffix
    if head.startswith(b"version https://git-lfs"):
        raise BadFileError("a Git LFS pointer, not the data. Run: git lfs pull")
    for magic, what in OTHER_TYPES.items():
        if head.startswith(magic):
            raise unreadable(what)
    suffix = type_suffix(name)
    return suffix if suffix in BINARY_SUFFIXES else None


def _text_type(head: bytes, name: str, hints: Hints) -> str:
    suffix, text = type_suffix(name), head.decode("utf-8-sig", "replace").lstrip()
    if suffix not in PROSE and PAGE.match(text):
        raise unreadable("a web page or XML", "If a site shows the rows, download them from it.")
    if suffix in READERS and suffix != ".txt":
        return suffix
    wanted = {*KNOWN, *map(column_name, hints.columns)}
    keys = set(map(column_name, re.findall(r'"([^"]*)"\s*:', text)))
    if text.startswith(("{", "[")) and (suffix != ".txt" or keys & wanted):
        return ".json"
    if suffix in MARKUP:
        remedy = "Export the rows as one of those or, to train on it as it is, name it .txt."
        raise unreadable(f"{suffix} is not a type of data file", remedy)
    first = text.partition("\n")[0].translate(str.maketrans(";\t|", ",,,", '"'))
    names = set(map(column_name, first.split(",")))
    if suffix == ".txt":  # Excel gives this suffix to a table.
        if hints.of_prompts and not hints.whole_documents and _heads_questions(text, names, hints):
            return ".csv"
        is_prose = "\t" not in text and any(name.count("_") > 3 for name in names)
        return ".csv" if len(names & wanted) > 1 and not is_prose else ".txt"
    return ".csv" if names & wanted else ".txt"


def _heads_questions(text: str, names: set[str], hints: Hints) -> bool:
    """A table that has no answers has one known name at most. `names` are its first line's."""
    has_tab = "\t" in text.partition("\n")[0].strip()
    if names & QUESTION and (has_tab or len(names) == 1):
        return True
    has_a_sentence = any(name.count("_") > 3 for name in names)
    if names & hints.own_names:
        return has_tab or not has_a_sentence
    return has_tab and not has_a_sentence
