"""What `xtrain gc` must leave because of releases that it cannot read."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from xtrain_dagster.base.errors import XtrainError
from xtrain_dagster.base.hashing import hash_file
from xtrain_dagster.base.home import Home
from xtrain_dagster.releases.history import Snapshot
from xtrain_dagster.releases.registry import Registry
from xtrain_dagster.releases.release import RECEIPT
from xtrain_dagster.stages.receipt import stages
from xtrain_dagster.store.entry import MANIFEST, Manifest


@dataclass
class Doubts:
    recipes: set[str] = field(default_factory=set)
    """Those with no live release to choose by. All their releases stay."""
    releases: set[tuple[str, int]] = field(default_factory=set)
    entries: set[Path] = field(default_factory=set)
    notices: list[str] = field(default_factory=list)


def read_registries(
    home: Home, registries: Mapping[str, Registry]
) -> tuple[dict[str, Snapshot], Doubts]:
    snapshots, doubts = {}, Doubts()
    for name, registry in registries.items():
        try:
            snapshots[name] = registry.snapshot()
        except XtrainError as error:
            snapshots[name] = registry.rebuilt()
            doubts.recipes.add(name)
            doubts.releases |= {(name, each.number) for each in snapshots[name].releases}
            doubts.notices.append(f"All of {name}'s releases were left. {error}")
    for name, snapshot in snapshots.items():
        for number, damaged in snapshot.damaged.items():
            folder = registries[name].folder(number)
            if name not in doubts.recipes:
                doubts.notices.append(f"Release {number} of {name} was left. {damaged.problem}")
            if damaged.entries is None:
                _leave_all_older(folder, home, snapshots, doubts)
                continue
            doubts.releases |= {damaged.parent} if damaged.parent else set()
            doubts.entries |= {home.store / kind / key for kind, key in damaged.entries.items()}
            own, stored = (
                hash_file(folder / RECEIPT),
                home.store.glob(f"{stages.RECEIPT.name}/*/{RECEIPT}"),
            )
            doubts.entries |= {path.parent for path in stored if hash_file(path) == own}
    return snapshots, doubts


def _leave_all_older(
    folder: Path, home: Home, snapshots: Mapping[str, Snapshot], doubts: Doubts
) -> None:
    """With its receipt unreadable too, a release may have been made from anything before it."""
    changed = datetime.fromtimestamp(folder.stat().st_ctime, UTC)
    doubts.entries |= {path for path, made in _entries(home) if made <= changed}
    doubts.releases |= {
        (name, release.number)
        for name, snapshot in snapshots.items()
        for release in snapshot.releases
        if release.created_at <= changed and name != folder.parent.name
    }
    doubts.notices.append(
        f"Nothing says what {folder} was made from, so older results and other recipes' older "
        "releases stay until it is restored or deleted."
    )


def _entries(home: Home) -> Iterator[tuple[Path, datetime]]:
    for path in home.store.glob(f"*/*/{MANIFEST}"):
        with suppress(OSError, ValueError, XtrainError):
            yield path.parent, Manifest.read(path).created_at
