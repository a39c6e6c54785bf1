"""Which entries hold for a run, and its sources with those set aside."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from xtrain_dagster.base.errors import UsageError, XtrainError
from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.recipe.fields import flatten, is_under
from xtrain_dagster.releases.receipt import StageRecord, read_receipt
from xtrain_dagster.stages.data.metrics import SourceMetrics
from xtrain_dagster.stages.data.quarantine.pinned import ROWS_PIN, HeldRows, QuarantinePins
from xtrain_dagster.stages.data.quarantine.record import (
    WHOLE_FILES,
    LeftOut,
    SetAside,
    file_name,
    has_marks,
    marks_folder,
    read_entries,
)
from xtrain_dagster.stages.data.readers.suffixes import type_suffix
from xtrain_dagster.stages.data.sources.pinned import Listing, PinnedSource, SourceFile, SourcePins

JUDGED_BY = ("data", "model.chat_template", "model.chat_template_kwargs")
WHERE_IT_LIES = ("data.path", "data.revision", "data.cid", "data.gateway", "data.exclude")


def with_quarantine(pins: SourcePins, invocation: Invocation) -> SourcePins:
    if not invocation.recipe.data.quarantine:
        return pins
    held = [each for each in standing(pins, invocation) if not each.accepted]
    return without(pins, held, invocation)


def standing(pins: SourcePins, invocation: Invocation) -> list[SetAside]:
    """One that has lost its hashes or its earlier versions is found again."""
    home, recipe, settings = invocation.home, invocation.file.name, settings_of(pins, invocation)

    def is_whole(entry: SetAside) -> bool:
        has_earlier = not entry.earlier or stored_rows(entry.earlier, pins, invocation) is not None
        return entry.cause in WHOLE_FILES or (has_marks(home, recipe, entry) and has_earlier)

    return [each for each in current(invocation) if each.settings == settings and is_whole(each)]


def current(invocation: Invocation) -> list[SetAside]:
    """Rows stay out while each release is made without them. Any other has judged them anew."""
    if not (entries := read_entries(invocation.home, invocation.file.name).values()):
        return []
    live, kept_out = invocation.registry.live_number(), _kept_out_of_live(invocation)
    return [e for e in entries if e.cause in WHOLE_FILES or e.live == live or e.id in kept_out]


def stored_rows(key: str, pins: SourcePins, invocation: Invocation) -> Path | None:
    """Not one from before `data.exclude` changed, since it may hold an excluded row."""
    entry = invocation.store.get("source_rows", key)
    if entry and entry.manifest.ingredients.pinned["the excluded rows"] == pins.excluded_digest:
        return entry.path
    return None


def settings_of(pins: SourcePins, invocation: Invocation) -> str:
    """A file may be mended in the recipe, as by listing its label or naming its columns."""
    fields = flatten(invocation.recipe, JUDGED_BY)
    read_by = {name: value for name, value in fields.items() if not is_under(name, WHERE_IT_LIES)}
    code = [source.transform and source.transform.digest for source in pins.sources]
    return hash_value([read_by, code, pins.kind, pins.answer_schema])[:32]


def without(pins: SourcePins, entries: Sequence[SetAside], invocation: Invocation) -> SourcePins:
    """In the place of whatever `pins` leaves out."""
    sources, unread, listings = [], list[LeftOut](), {}
    for source in pins.sources:
        whole = pins.quarantine.listings.get(source.field)
        listing = Listing.model_validate(whole) if whole else source.listing
        found = {item: _entry_of(source, item, entries) for item in listing.items}
        rest = tuple(item for item, entry in found.items() if not entry)
        if 0 < len(rest) < len(found):  # If none is left, reading them says best what is wrong.
            unread += [left_out(source, item, entry.id) for item, entry in found.items() if entry]
            listings[source.field] = listing.model_dump(mode="json")
            listing = listing.model_copy(update={"items": rest})
        sources.append(source.model_copy(update={"listing": listing}))

    def held(entry: SetAside) -> HeldRows:
        earlier = stored_rows(entry.earlier, pins, invocation) if entry.earlier else None
        return HeldRows(id=entry.id, file=entry.file, earlier=earlier)

    with_rows = [each for each in entries if each.cause not in WHOLE_FILES]
    quarantine = QuarantinePins(
        folder=marks_folder(invocation.home, invocation.file.name),
        entries=tuple(map(held, with_rows)),
        unread=tuple(sorted(unread, key=lambda each: each.file)),
        listings=listings,
        unsampled=frozenset(each.source for each in with_rows),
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
    recorded = (
        SourceMetrics.of(source_rows).quarantined if "quarantined" in source_rows.metrics else ()
    )
    if any(each.restored for each in recorded):
        raise UsageError("It had earlier versions of rows that a bad export had overwritten.")
    quarantine = QuarantinePins(recorded=recorded, unsampled=frozenset(e.source for e in recorded))
    return pins.model_copy(update={"quarantine": quarantine})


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
