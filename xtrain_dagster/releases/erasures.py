"""The signed records of what was erased from a release, each with the old and new hashes."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from xtrain_dagster.base.record import Record, Stored
from xtrain_dagster.releases.envelope import Envelope

ERASURES = "erasures"
PREDICATE_TYPE = "urn:xtrain:erasure"
ERASABLE = "reports/"
"""No erasure can stand for a change to anything else, such as the weights."""


class Change(Record):
    name: str
    old: str | None
    """None for a file that the erasure added."""
    new: str


class Erasure(Stored):
    receipt: str
    """The SHA-256 of the release's `receipt.json`."""
    erased_at: str
    files: tuple[Change, ...]


def erasure_files(folder: Path) -> list[Path]:
    return sorted((folder / ERASURES).glob("[0-9]*.json"))


def erasure_in(envelope: Envelope) -> Erasure:
    """Raises ValueError."""
    try:
        fields = json.loads(envelope.payload)
        if fields["predicateType"] == PREDICATE_TYPE:
            return Erasure.from_stored(fields["predicate"], "The record of an erasure")
    except (KeyError, TypeError):
        pass
    raise ValueError("it is no record of an erasure")


def hashes_after(
    files: Mapping[str, str], erasures: Iterable[Erasure]
) -> dict[str, set[str | None]]:
    """What each file may hold. A record is written before its files, so the old may still stand."""
    allowed: dict[str, set[str | None]] = defaultdict(lambda: {None})
    allowed.update({name: {sha256} for name, sha256 in files.items()})
    for change in (change for erasure in erasures for change in erasure.files):
        if change.name.startswith(ERASABLE) and change.old in allowed[change.name]:
            allowed[change.name].add(change.new)
    return dict(allowed)
