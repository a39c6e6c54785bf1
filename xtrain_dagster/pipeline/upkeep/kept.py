"""Which releases keep their weights, and which store entries are needed."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from xtrain_dagster.base.home import Home
from xtrain_dagster.core.last_used import in_use
from xtrain_dagster.models.weights import Weights
from xtrain_dagster.releases.history import Snapshot
from xtrain_dagster.releases.release import Release
from xtrain_dagster.stages.scaling.ledger import study_entries


def kept_releases(snapshot: Snapshot, newest: int | None) -> set[int]:
    """The newest few, the live one, the champion, and those that the live one was compared with."""
    whole = [release for release in snapshot.releases if snapshot.has_weights(release)]
    kept = {release.number for release in (whole if newest is None else whole[-newest:])}
    kept |= {release.number for release in (snapshot.live, snapshot.champion) if release}
    if live := snapshot.live:
        kept |= {number for each in live.judgements.values() for number in each.references.values()}
    return kept


def kept_by_recipe(
    home: Home,
    snapshots: Mapping[str, Snapshot],
    keep: Mapping[str, int],
    also: set[tuple[str, int]],
) -> dict[str, set[int]]:
    kept = {name: kept_releases(each, keep.get(name)) for name, each in snapshots.items()}
    for name, number in also:
        kept.setdefault(name, set()).add(number)
    releases = [r for name, s in snapshots.items() for r in s.releases if r.number in kept[name]]
    for name, number in built_upon(releases, home):
        kept.setdefault(name, set()).add(number)
    return kept


def dropped_releases(kept: set[int], newest: int | None, snapshot: Snapshot) -> set[int]:
    whole = {release.number for release in snapshot.releases if snapshot.has_weights(release)}
    return whole - kept - kept_releases(snapshot, newest)


def built_upon(releases: list[Release], home: Home) -> set[tuple[str, int]]:
    """The releases of other recipes whose weights lie under these, as in an SFT then DPO chain."""
    folders = [folder for release in releases for folder in _folders(release.base_model)]
    # Only the last parts count, because a home may have been moved.
    places = [folder.parts[-5:-2] for folder in folders]
    return {
        (place[1], int(place[2]))
        for place in places
        if len(place) == 3 and place[0] == home.releases.name and place[2].isdecimal()
    }


def needed_entries(
    home: Home, snapshots: Mapping[str, Snapshot], kept: Mapping[str, set[int]]
) -> set[Path]:
    """What kept releases were made from, what recipes used last or began, and what studies hold."""
    keys = [
        pair
        for name, snapshot in snapshots.items()
        for release in snapshot.releases
        if release.number in kept[name]
        for pair in release.entries.items()
    ]
    return {home.store / kind / key for kind, key in [*keys, *in_use(home), *study_entries(home)]}


def _folders(weights: Weights | None) -> Iterator[Path]:
    while weights:
        if weights.folder:
            yield weights.folder
        weights = weights.base
