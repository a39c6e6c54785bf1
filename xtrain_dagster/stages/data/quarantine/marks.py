"""A hash of each record, by which it is known again in a renamed, sorted or grown file."""

import hashlib
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from xtrain_dagster.base.files import write_atomically
from xtrain_dagster.stages.data.verdicts import AGED_OUT

Marks = NDArray[np.uint64]
COLUMNS = ("line", "id", "made_from", "key", "reason", "detail")


def marks_of(table: pa.Table, *, is_feedback: bool) -> Marks:
    """An entry of feedback goes by its number, until it is erased or has aged out."""
    digests = bytearray()
    for batch in table.select(COLUMNS).to_batches(1 << 16):
        for line, own, made_from, key, reason, detail in zip(
            *batch.to_pydict().values(), strict=True
        ):
            about: tuple[object, ...] = (made_from or own, key, reason == "excluded")
            if is_feedback:
                about = (line, key, reason in ("excluded", AGED_OUT))
            elif own is None:  # A record that is no row has only its key, or else its line.
                about = (key, reason) if key is not None else (line, reason, detail)
            digests += hashlib.blake2b(repr(about).encode(), digest_size=8).digest()
    return np.frombuffer(digests, "<u8")


def write_marks(folder: Path, entry: str, marks: Marks) -> None:
    write_atomically(folder / entry, np.unique(marks).astype("<u8").tobytes())


def read_marks(folder: Path, entry: str) -> Marks:
    """None if their file is lost. The check then finds the same rows again."""
    try:
        return np.frombuffer((folder / entry).read_bytes(), "<u8")
    except (FileNotFoundError, ValueError):
        return np.empty(0, np.uint64)
