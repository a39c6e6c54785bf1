"""Which entries hold for a run, and its sources with those set aside."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from xtrain_dagster.base.errors import XtrainError
from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.recipe.fields import flatten, is_under
from xtrain_dagster.releases.receipt import StageRecord, read_receipt
from xtrain_dagster.stages.data.quarantine.pinned import ROWS_PIN, QuarantinePins
from xtrain_dagster.stages.data.quarantine.record import (
    WHOLE_FILES,
    LeftOut,
    SetAside,
    file_name,
    marks_folder,
    read_entries,
)
from xtrain_dagster.stages.data.readers.suffixes import type_suffix
from xtrain_dagster.stages.data.sources.pinned import PinnedSource, SourceFile, SourcePins

JUDGED_BY = ("data", "model.chat_template", "model.chat_template_kwargs")
WHERE_IT_LIES = ("data.path", "data.revision", "data.cid", "data.gateway", "data.exclude")


def with_quarantine(pins: SourcePins, invocation: Invocation) -> SourcePins:
    if not invocation.recipe.data.quarantine:
        return pins
    held = [each for each in standing(pins, invocation) if not each.accepted]
    return without(pins, held, invocation)


def standing(pins: SourcePins, invocation: Invocation) -> list[SetAside]:
    """Rows stay out while each release is made without them. Any other has judged them anew."""
    settings = settings_of(pins, invocation)
    recorded = read_entries(invocation.home, invocation.file.name).values()
    if not (entries := [each for each in recorded if each.settings == settings]):
        return []
    live, kept_out = invocation.registry.live_number(), _kept_out_of_live(invocation)
    return [e for e in entries if e.cause in WHOLE_FILES or e.live == live or e.id in kept_out]


def settings_of(pins: SourcePins, invocation: Invocation) -> str:
    """A file may be mended in the recipe, as by listing its label or naming its columns."""
    fields = flatten(invocation.recipe, JUDGED_BY)
    read_by = {name: value for name, value in fields.items() if not is_under(name, WHERE_IT_LIES)}
    code = [source.transform and source.transform.digest for source in pins.sources]
    return hash_value([read_by, code, pins.kind, pins.answer_schema])[:32]


def without(pins: SourcePins, entries: Sequence[SetAside], invocation: Invocation) -> SourcePins:
    """The files that `pins` has already left unread stay so."""
    sources, unread = [], [*pins.quarantine.unread]
    for source in pins.sources:
        found = {item: _entry_of(source, item, entries) for item in source.listing.items}
        rest = tuple(item for item, entry in found.items() if not entry)
        if not rest:  # Reading them says best what is wrong.
            sources.append(source)
            continue
        unread += [left_out(source, item, entry.id) for item, entry in found.items() if entry]
        listing = source.listing.model_copy(update={"items": rest})
        sources.append(source.model_copy(update={"listing": listing}))
    quarantine = QuarantinePins(
        folder=marks_folder(invocation.home, invocation.file.name),
        entries=tuple(each.id for each in entries if each.cause not in WHOLE_FILES),
        unread=tuple(sorted(unread, key=lambda each: each.file)),
    )
    return pins.model_copy(update={"sources": tuple(sources), "quarantine": quarantine})


def file_by_file(pins: SourcePins) -> Iterator[PinnedSource]:
    """A source for each file that could be left unread."""
    for source in pins.sources:
        if source.role == "validation" or source.is_feedback:
            continue
        for item in source.listing.items:
            listing = source.listing.model_copy(update={"items": (item,)})
            yield source.model_copy(update={"listing": listing})


def left_out(source: PinnedSource, item: SourceFile, entry: str) -> LeftOut:
    name = file_name(source.field, item.name)
    return LeftOut(entry=entry, source=source.field, file=name, digest=item.digest)


def as_recorded(pins: SourcePins, source_rows: StageRecord) -> SourcePins:
    """For a rerun, which needs nothing of the record but what the receipt says."""
    listed: Any = source_rows.metrics.get("quarantined", ())
    recorded = tuple(LeftOut.model_validate(each) for each in listed)
    return pins.model_copy(update={"quarantine": QuarantinePins(recorded=recorded)})


def as_read(digests: Mapping[str, str], quarantined: Iterable[LeftOut]) -> dict[str, str]:
    """A file without some of its rows is other content than the whole file is."""
    lines: dict[str, list[str]] = {}
    for each in quarantined:
        lines.setdefault(each.digest, []).extend(each.lines)
    return {
        name: hash_value([digest, sorted({*lines[digest]})]) if digest in lines else digest
        for name, digest in digests.items()
    }


def _entry_of(
    source: PinnedSource, item: SourceFile, entries: Sequence[SetAside]
) -> SetAside | None:
    """A suffix may decide how a file is read. All empty files are alike, and each is news."""
    name = file_name(source.field, item.name)
    for each in entries:
        if (each.source, each.digest) != (source.field, item.digest):
            continue
        if each.cause == "unreadable" and type_suffix(each.file) == type_suffix(name):
            return each
        if each.cause == "empty" and each.file == name:
            return each
    return None


def _kept_out_of_live(invocation: Invocation) -> set[str]:
    if (live := invocation.registry.live_number()) is None:
        return set()
    with suppress(XtrainError):  # The check of the data stops at a damaged release.
        stages = read_receipt(invocation.registry.folder(live)).stages
        pinned: Any = stages["source_rows"].ingredients.pinned.get(ROWS_PIN, ())
        return set(pinned)
    return set(read_entries(invocation.home, invocation.file.name))
