"""The files that `source_rows` would stop at, or would get little or nothing from."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow.compute as pc

from xtrain_dagster.base.errors import UsageError, is_disk_full
from xtrain_dagster.stages.data.quarantine.record import SetAside, file_name
from xtrain_dagster.stages.data.quarantine_pins import file_by_file, standing, without
from xtrain_dagster.stages.data.quarantine_rows import Mask
from xtrain_dagster.stages.data.redacting.answers import BREAKS, FEWEST_BROKEN
from xtrain_dagster.stages.data.refusals import RenamedColumnError, UnreadableFileError, check_rows
from xtrain_dagster.stages.data.source_parser import SourceParser
from xtrain_dagster.stages.data.sources.pinned import SourcePins
from xtrain_dagster.stages.data_check.quarantine.candidates import Candidate, Choice, Chooser

MOSTLY = 0.5


def unreadable_files(chooser: Chooser, pins: SourcePins) -> tuple[list[SetAside], list[Candidate]]:
    """And the other files. Raises for one that cannot be set aside."""
    try:
        entries, candidates = [], chooser.candidates(pins)
    except UnreadableFileError:
        entries = [*_one_by_one(chooser, pins)]
        held = [each for each in standing(pins, chooser.invocation) if each.cause == "empty"]
        rest = without(pins, [*held, *entries], chooser.invocation)
        candidates = chooser.candidates(rest.model_copy(update={"quarantine": pins.quarantine}))
    others = []
    for each in candidates:
        found = (
            [] if each.file.source.is_feedback or each.out.any() else _without_rows(chooser, each)
        )
        entries += found
        if not found:
            others.append(each)
    return entries, others


def invalid_rows(candidates: Sequence[Candidate], allowed: float) -> Iterator[Choice]:
    """Of one source: files that are mostly invalid, and the worst others until the rest passes."""
    invalid = sum(int(each.invalid.sum()) for each in candidates)
    total = sum(int((~each.out).sum()) for each in candidates)
    suspects = [each for each in candidates if each.invalid.any() and each.new.any()]
    for each in sorted(suspects, key=lambda each: -each.invalid[each.new].mean()):
        new, bad = each.new, each.new & each.invalid
        is_mostly = each.invalid[~each.out].mean() > max(MOSTLY, allowed)
        is_too_much = invalid > allowed * total and bad.sum() > allowed * new.sum()
        if not bad.any() or not (is_mostly or is_too_much):
            continue
        text = (
            f"{bad.sum():,} of {new.sum():,} new rows are invalid, and data.max_invalid_fraction "
            f"allows {allowed * 100:g}%. {_first_cause(each, bad)}"
        )
        invalid, total = invalid - int(bad.sum()), total - int(new.sum())
        yield Choice(each, new, "invalid", text)


def broken_answers(candidates: Sequence[Candidate]) -> Iterator[Choice]:
    """Of one source: the worst files, until `data.redact` lets the rest through."""

    def broken(each: Candidate) -> Mask:
        starts = pc.starts_with(each.file.table["detail"], BREAKS).fill_null(False)
        return np.asarray(starts, bool) & ~each.out

    # Without a live release, the recipe is likelier to be at fault.
    files = [(each, rows) for each in candidates if each.known and (rows := broken(each)).any()]
    total = sum(int(rows.sum()) for _, rows in files)
    for each, rows in sorted(files, key=lambda pair: -(pair[1] & pair[0].new).sum()):
        if total >= FEWEST_BROKEN and (bad := rows & each.new).any():
            total -= int(bad.sum())
            text = f"{bad.sum():,} new rows are refused. {_first_cause(each, bad)}"
            yield Choice(each, each.new, "refused", text)


def _one_by_one(chooser: Chooser, pins: SourcePins) -> Iterator[SetAside]:
    store, home = chooser.invocation.store, chooser.invocation.home
    for source in file_by_file(pins):
        try:
            SourceParser(source, pins, store, home).read(chooser.reporter)
        except UnreadableFileError as error:
            if is_disk_full(error):
                raise
            (item,) = source.listing.items
            text = str(error).replace(item.location, file_name(source.field, item.name), 1)
            yield from chooser.whole_file(source, item, "unreadable", text)


def _without_rows(chooser: Chooser, candidate: Candidate) -> list[SetAside]:
    source, item, table = candidate.file.source, candidate.file.item, candidate.file.table
    if not table.num_rows:
        return chooser.whole_file(source, item, "empty", "It has no rows.")
    if candidate.invalid.all():
        text = f"No row of it is valid. {_first_cause(candidate, candidate.invalid)}"
        return chooser.whole_file(source, item, "unreadable", text)
    return []


def renamed_columns(chooser: Chooser, candidates: Sequence[Candidate]) -> Iterator[SetAside]:
    """Of one source: files whose answers the teacher's would replace."""
    files = {each.file.item.name: each.file for each in candidates}
    while files:
        source = next(iter(files.values())).source
        try:
            tables = [(name, file.table) for name, file in files.items()]
            check_rows(tables, source, chooser.invocation.recipe)
        except RenamedColumnError as error:
            yield from chooser.whole_file(
                source, files.pop(error.file).item, "unreadable", str(error)
            )
        except UsageError:  # The stage itself says so, if it holds for the rest too.
            return
        else:
            return


def _first_cause(candidate: Candidate, invalid: Mask) -> str:
    table, at = candidate.file.table, int(np.argmax(invalid))
    return f"{candidate.name}:{table['line'][at].as_py()}: {table['detail'][at].as_py()}"
