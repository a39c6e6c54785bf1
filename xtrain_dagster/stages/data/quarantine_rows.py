"""Dropping the rows that are set aside, before anything else sees them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from xtrain_dagster.stages.data.arrow_files import numbers
from xtrain_dagster.stages.data.parts import joined
from xtrain_dagster.stages.data.quarantine.marks import Marks, contents_of, marks_of, read_marks
from xtrain_dagster.stages.data.quarantine.pinned import QuarantinePins
from xtrain_dagster.stages.data.quarantine.record import QUARANTINED, LeftOut, file_name
from xtrain_dagster.stages.data.quarantine_earlier import counted_rows, earlier_versions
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
    restored = [[*_restored(each, read, masks, pins.quarantine)] for each in read]
    for each, mask, earlier in zip(read, masks, restored, strict=True):
        if mask.any() and each.source.spec.max_samples:  # They take no place in the sample.
            each.table = each.table.filter(~mask)
        elif mask.any():
            ids = pa.chunked_array([*kept.chunks, *joined(earlier)["id"].chunks], pa.string())
            each.table = _dropped(each.table, mask, ids.combine_chunks())
        if earlier:
            each.table = joined([each.table, *earlier]).sort_by("line")


def _restored(
    file: ReadFile, read: Sequence[ReadFile], masks: Sequence[Mask], pins: QuarantinePins
) -> Iterator[pa.Table]:
    """The versions that its rows have overwritten. It counts them in the file's `left_out`."""
    stored, left_out = {each.id: each.earlier for each in pins.entries}, []
    for each in file.left_out:
        if not (path := stored.get(each.entry)):
            left_out.append(each)
            continue
        files = zip(read, masks, strict=True)
        staying = joined(f.table.filter(~out) for f, out in files if f.source.field == each.source)
        going = file.table.filter(_within(file, each))
        earlier = earlier_versions(counted_rows(path, each.source), going, staying)
        left_out.append(each.model_copy(update={"restored": earlier.num_rows}))
        yield earlier
    file.left_out = (*left_out,)


def rest_of(read: Sequence[ReadFile], pins: SourcePins) -> list[ReadFile]:
    """Copies of these files, without the records that are set aside."""
    copies = [replace(each) for each in read]
    masks = zip(copies, find_rows(copies, pins.quarantine), strict=True)
    return [replace(f, table=f.table.filter(~out)) if out.any() else f for f, out in masks]


def find_rows(read: Sequence[ReadFile], pins: QuarantinePins) -> Iterator[Mask]:
    """Each file's records that are set aside. It also notes them in the file's `left_out`."""
    for each, found in zip(read, _by_marks(read, pins), strict=True):
        lines, taken = numbers(each.table, "line"), np.zeros(each.table.num_rows, bool)
        for out in pins.recorded:
            if out.lines and (out.source, out.digest) == (each.source.field, each.item.digest):
                found[out.entry] = _within(each, out)
        for entry, mask in found.items():
            if (own := mask & ~taken).any():
                taken |= own
                size = {"rows": int(own.sum()), "lines": _spans(lines, own)}
                each.left_out += (left_out(each.source, each.item, entry).model_copy(update=size),)
        yield taken


def _by_marks(read: Sequence[ReadFile], pins: QuarantinePins) -> list[dict[str, Mask]]:
    """For each file, by entry. One is mended once its own file lacks a row, and no copy has all."""
    found: list[dict[str, Mask]] = [{} for _ in read]
    if not (pins.entries and pins.folder):
        return found
    files = [
        (f, masks, marks_of(f.table, is_feedback=f.source.is_feedback), contents_of(f.table))
        for f, masks in zip(read, found, strict=True)
        if f.source.role != "validation"
    ]
    names = {file_name(each.source.field, each.item.name) for each in read}
    for entry in pins.entries:
        theirs, suspect = read_marks(pins.folder, entry.id)
        own = [_holding(f, marks, theirs) for f, _, marks, _ in files]
        if entry.file in names and not any(mask.any() for mask in own):
            continue
        for (_, masks, _, contents), mask in zip(files, own, strict=True):
            masks[entry.id] = mask | np.isin(contents, suspect)
    for each, masks, *_ in files:
        if each.source.is_feedback and masks:
            unmended = ~_given_again(each.table, np.logical_or.reduce([*masks.values()]))
            masks.update({entry: mask & unmended for entry, mask in masks.items()})
    return found


def _holding(file: ReadFile, marks: Marks, theirs: Marks) -> Mask:
    """An entry's records, in a file that has them all. Feedback goes row by row."""
    mask = np.isin(marks, theirs)
    return mask & (file.source.is_feedback or len(np.unique(marks[mask])) == len(theirs))


def _given_again(feedback: pa.Table, held: Mask) -> Mask:
    """The entries that a later one replaces, which is not itself set aside."""
    keys, lines = numbers(feedback, "key"), numbers(feedback, "line")
    latest = dict(zip(keys[~held].tolist(), lines[~held].tolist(), strict=True))
    return np.array([latest.get(key, 0) for key in keys.tolist()], np.int64) > lines


def _within(file: ReadFile, out: LeftOut) -> Mask:
    lines, (firsts, lasts) = numbers(file.table, "line"), np.array(out.spans).T
    span = np.searchsorted(firsts, lines, "right") - 1
    return (span >= 0) & (lines <= lasts[span])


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
