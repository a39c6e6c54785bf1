"""Hashes by which a record is known again: in a renamed, sorted or grown file, or in any other."""

import hashlib
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from xtrain_dagster.base.files import write_atomically
from xtrain_dagster.stages.data.verdicts import AGED_OUT

Marks = NDArray[np.uint64]
COLUMNS = ("line", "id", "made_from", "key", "reason", "detail")
ENDED = ("excluded", AGED_OUT)


def marks_of(table: pa.Table, *, is_feedback: bool) -> Marks:
    """An entry of feedback goes by its number, until it is erased or has aged out."""
    digests, seen = bytearray(), Counter[object]()
    for batch in table.select(COLUMNS).to_batches(1 << 16):
        for line, own, made_from, key, reason, detail in zip(
            *batch.to_pydict().values(), strict=True
        ):
            about: tuple[object, ...] = (made_from or own, key, reason == "excluded")
            if is_feedback:
                about = (line, key, reason in ENDED)
            elif own is None and key is not None:
                about = (key, reason)
            elif own is None:  # Nothing is left of it but its fault, so those are counted.
                seen[reason, detail] += 1
                about = (seen[reason, detail], reason, detail)
            digests += hashlib.blake2b(repr(about).encode(), digest_size=8).digest()
    return np.frombuffer(digests, "<u8")


def contents_of(table: pa.Table) -> Marks:
    """The start of each row's id, which its copies share. 0 for a record that is no row."""
    columns = (table[name].to_pylist() for name in ("id", "made_from", "reason"))
    starts = (
        int((made_from or own)[:16], 16) if own and reason not in ENDED else 0
        for own, made_from, reason in zip(*columns, strict=True)
    )
    return np.fromiter(starts, np.uint64)


def write_marks(folder: Path, entry: str, marks: Marks, contents: Marks) -> None:
    write_atomically(folder / entry, np.stack([marks, contents]).astype("<u8").tobytes())


def read_marks(folder: Path, entry: str) -> tuple[Marks, Marks]:
    """Its records' marks, and the contents that are out wherever they come."""
    marks, contents = np.frombuffer((folder / entry).read_bytes(), "<u8").reshape(2, -1)
    return np.unique(marks), contents[contents > 0]
