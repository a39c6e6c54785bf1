"""Dropping the rows that are set aside, before anything else sees them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from xtrain_dagster.stages.data.arrow_files import numbers
from xtrain_dagster.stages.data.quarantine.marks import Marks, marks_of, read_marks
from xtrain_dagster.stages.data.quarantine.pinned import QuarantinePins
from xtrain_dagster.stages.data.quarantine.record import QUARANTINED
from xtrain_dagster.stages.data.quarantine_pins import left_out
from xtrain_dagster.stages.data.source_parser import ReadFile
from xtrain_dagster.stages.data.sources.pinned import SourcePins

Mask = NDArray[np.bool_]
DETAIL = "data.quarantine set it aside"
OF_THE_RECORD = ("key", "found", "raw_prompt", "raw_answer", "slices")
"""Without these it replaces no older version of itself, and rewords no item of a test."""


def set_aside(read: Sequence[ReadFile], pins: SourcePins) -> None:
    """Changes the `table` and `left_out` of each file that has such rows, and not the cache."""
    if not (pins.quarantine.entries or pins.quarantine.recorded):
        return
    masks = [*find_rows(read, pins.quarantine)]
    if not any(mask.any() for mask in masks):
        return
    rest = [each.table["id"].filter(~mask) for each, mask in zip(read, masks, strict=True)]
    kept = pa.chunked_array([chunk for ids in rest for chunk in ids.chunks], pa.string())
    for each, mask in zip(read, masks, strict=True):
        if mask.any() and each.source.spec.max_samples:  # They take no place in the sample.
            each.table = each.table.filter(~mask)
        elif mask.any():
            each.table = _dropped(each.table, mask, kept.combine_chunks())


def rest_of(read: Sequence[ReadFile], pins: SourcePins) -> list[ReadFile]:
    """Copies of these files, without the records that are set aside."""
    copies = [replace(each) for each in read]
    masks = zip(copies, find_rows(copies, pins.quarantine), strict=True)
    return [replace(f, table=f.table.filter(~out)) if out.any() else f for f, out in masks]


def has_reason(table: pa.Table, reason: str) -> Mask:
    return np.asarray(pc.equal(table["reason"], reason).fill_null(False), bool)


def find_rows(read: Sequence[ReadFile], pins: QuarantinePins) -> Iterator[Mask]:
    """Each file's records that are set aside. It also notes them in the file's `left_out`."""
    held = {entry: read_marks(pins.folder, entry) for entry in pins.entries if pins.folder}
    for each in read:
        lines, taken = numbers(each.table, "line"), np.zeros(each.table.num_rows, bool)
        for entry, mask in (*_by_marks(each, held), *_by_lines(each, pins)):
            if (own := mask & ~taken).any():
                taken |= own
                size = {"rows": int(own.sum()), "lines": _spans(lines, own)}
                each.left_out += (left_out(each.source, each.item, entry).model_copy(update=size),)
        yield taken


def _by_marks(file: ReadFile, held: dict[str, Marks]) -> Iterator[tuple[str, Mask]]:
    """A file that lacks one of an entry's rows has been mended. Feedback goes row by row."""
    if not held or file.source.role == "validation":
        return
    marks = marks_of(file.table, is_feedback=file.source.is_feedback)
    if file.source.is_feedback:
        unmended = ~_given_again(file.table, np.isin(marks, np.concatenate([*held.values()])))
        yield from ((entry, np.isin(marks, theirs) & unmended) for entry, theirs in held.items())
        return
    for entry, theirs in held.items():
        if len(theirs) <= len(marks) and np.isin(theirs, marks).all():
            yield entry, np.isin(marks, theirs)


def _given_again(feedback: pa.Table, held: Mask) -> Mask:
    """The entries that a later one replaces, which is not itself set aside."""
    keys, lines = numbers(feedback, "key"), numbers(feedback, "line")
    latest = dict(zip(keys[~held].tolist(), lines[~held].tolist(), strict=True))
    return np.array([latest.get(key, 0) for key in keys.tolist()], np.int64) > lines


def _by_lines(file: ReadFile, pins: QuarantinePins) -> Iterator[tuple[str, Mask]]:
    lines = numbers(file.table, "line")
    for each in pins.recorded:
        if each.lines and (each.source, each.digest) == (file.source.field, file.item.digest):
            firsts, lasts = np.array(sorted([*map(int, s.split("-"))] for s in each.lines)).T
            span = np.searchsorted(firsts, lines, "right") - 1
            yield each.entry, (span >= 0) & (lines <= lasts[span])


def _spans(lines: NDArray[np.int64], mask: Mask) -> tuple[str, ...]:
    edges = np.flatnonzero(np.diff(np.concatenate([[False], mask, [False]])))
    return tuple(f"{lines[first]}-{lines[end - 1]}" for first, end in edges.reshape(-1, 2))


def _dropped(table: pa.Table, mask: Mask, kept: pa.Array) -> pa.Table:
    """Later stages go by ids, so one that a kept row has too is that row's alone."""
    is_copy = mask & np.asarray(pc.is_in(table["id"], kept, skip_nulls=True), bool)

    def blanked(name: str, where: Mask) -> pa.ChunkedArray:
        # Taken, and not masked: Arrow leaves the bytes of a masked value where they were.
        return table[name].take(pa.array(np.arange(table.num_rows), mask=where))

    new = {name: blanked(name, mask) for name in OF_THE_RECORD}
    if is_copy.any():
        new |= {name: blanked(name, is_copy) for name in ("id", "row")}
    new["reason"] = pc.if_else(mask, QUARANTINED, table["reason"])
    new["detail"] = pc.if_else(mask, DETAIL, table["detail"])
    columns = [new.get(name, table[name]) for name in table.column_names]
    return pa.table(columns, schema=table.schema)
