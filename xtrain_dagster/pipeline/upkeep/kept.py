"""What `xtrain gc` keeps: releases' weights, the entries they need, and all it is unsure of."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from xtrain_dagster.base.errors import XtrainError
from xtrain_dagster.base.hashing import hash_file
from xtrain_dagster.base.home import Home
from xtrain_dagster.core.last_used import in_use
from xtrain_dagster.models.weights import Weights
from xtrain_dagster.pipeline.graph import STAGES
from xtrain_dagster.releases.history import Damaged, Snapshot
from xtrain_dagster.releases.registry import Registry
from xtrain_dagster.releases.release import RECEIPT, Release
from xtrain_dagster.stages.receipt.stages import RECEIPT as RECEIPT_STAGE
from xtrain_dagster.stages.scaling.ledger import study_entries
from xtrain_dagster.store.entry import MANIFEST, Manifest


class Kept:
    def __init__(
        self, home: Home, registries: Mapping[str, Registry], keep: Mapping[str, int]
    ) -> None:
        """`keep` says how many releases keep their weights. A recipe that it omits keeps all."""
        self.home, self.keep = home, keep
        self.snapshots: dict[str, Snapshot] = {}
        self.unreadable: set[str] = set()
        """The recipes with no live release to choose by. All their releases stay."""
        self.releases: set[tuple[str, int]] = set()
        training = [stage.name for stage in STAGES if stage.trains]
        self.entries = {home.store / kind / key for kind, key in in_use(home, training)}
        self.entries |= {home.store / kind / key for kind, key in study_entries(home)}
        self.notices: list[str] = []
        for name, registry in registries.items():
            self._read(name, registry)
        for name, snapshot in self.snapshots.items():
            for number, damaged in snapshot.damaged.items():
                if name not in self.unreadable:
                    self.notices.append(f"Release {number} of {name} was left. {damaged.problem}")
                self._keep_sources(damaged, registries[name].folder(number))
        for release in self._kept_releases():
            self._keep_bases(release)
        for release in self._kept_releases():
            self.entries |= {home.store / kind / key for kind, key in release.entries.items()}

    def dropped(self, name: str, snapshot: Snapshot) -> set[int]:
        """The releases that lose their weights. `snapshot` may be newer than the one read here."""
        whole = {release.number for release in snapshot.releases if snapshot.has_weights(release)}
        spare = whole - _wanted(snapshot, self.keep.get(name))
        return {number for number in spare if (name, number) not in self.releases}

    def _read(self, name: str, registry: Registry) -> None:
        try:
            self.snapshots[name] = registry.snapshot()
            numbers = _wanted(self.snapshots[name], self.keep.get(name))
        except XtrainError as error:
            self.snapshots[name] = registry.rebuilt()
            numbers = {each.number for each in self.snapshots[name].releases}
            self.unreadable.add(name)
            self.notices.append(f"All of {name}'s releases were left. {error}")
        self.releases |= {(name, number) for number in numbers | registry.held()}

    def _kept_releases(self) -> list[Release]:
        return [
            release
            for name, snapshot in self.snapshots.items()
            for release in snapshot.releases
            if (name, release.number) in self.releases
        ]

    def _keep_bases(self, release: Release) -> None:
        """Other recipes' releases whose weights lie under this one's, as with DPO after SFT."""
        weights: Weights | None = release.base_model
        while weights:
            # Only the last parts count, because a home may have been moved.
            place = weights.folder.parts[-5:-2] if weights.folder else ()
            if len(place) == 3 and place[0] == self.home.releases.name and place[2].isdecimal():
                self.releases.add((place[1], int(place[2])))
            weights = weights.base

    def _keep_sources(self, damaged: Damaged, folder: Path) -> None:
        """What the receipt of a damaged release says that it was made from."""
        if damaged.entries is None:
            self._keep_all_older(folder)
            return
        if damaged.parent:
            self.releases.add(damaged.parent)
        store, own = self.home.store, hash_file(folder / RECEIPT)
        self.entries |= {store / kind / key for kind, key in damaged.entries.items()}
        receipts = store.glob(f"{RECEIPT_STAGE.name}/*/{RECEIPT}")
        self.entries |= {path.parent for path in receipts if hash_file(path) == own}

    def _keep_all_older(self, folder: Path) -> None:
        """With its receipt unreadable too, a release may have been made from anything before it."""
        changed = datetime.fromtimestamp(folder.stat().st_ctime, UTC)
        for path in self.home.store.glob(f"*/*/{MANIFEST}"):
            with suppress(OSError, ValueError, XtrainError):
                if Manifest.read(path).created_at <= changed:
                    self.entries.add(path.parent)
        for name in self.snapshots.keys() - {folder.parent.name}:
            releases = self.snapshots[name].releases
            self.releases |= {(name, r.number) for r in releases if r.created_at <= changed}
        self.notices.append(
            f"Nothing says what {folder} was made from, so older results and other recipes' older "
            "releases stay until it is restored or deleted."
        )


def _wanted(snapshot: Snapshot, newest: int | None) -> set[int]:
    """The newest few, the live one, the champion, and those that the live one was compared with."""
    whole = [release for release in snapshot.releases if snapshot.has_weights(release)]
    kept = {release.number for release in (whole if newest is None else whole[-newest:])}
    kept |= {release.number for release in (snapshot.live, snapshot.champion) if release}
    if live := snapshot.live:
        kept |= {number for each in live.judgements.values() for number in each.references.values()}
    return kept
