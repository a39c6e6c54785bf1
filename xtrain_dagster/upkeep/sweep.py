"""Freeing disk space: choose what nothing needs, and remove it."""

import os
import shutil
import time
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from xtrain_dagster.files import files_under
from xtrain_dagster.home import Home
from xtrain_dagster.locks import is_held
from xtrain_dagster.pipeline.graph import PACKAGES
from xtrain_dagster.publish.repair import TENSORS
from xtrain_dagster.record import Record
from xtrain_dagster.releases.history import Snapshot
from xtrain_dagster.releases.registry import Registry
from xtrain_dagster.store.store import Store
from xtrain_dagster.upkeep.holds import Hold, active_holds
from xtrain_dagster.upkeep.kept import built_upon, kept_releases, needed_entries

DEFAULT_DAYS = 14
"""For what no release needs but a later run may be glad of: caches, scores, states and logs."""
RESULTS = (*PACKAGES, "export")
"""Each stage's, and quantized weights that have yet to be scored."""
# Small, and what lets a run go on while the Hub is out of reach.
LASTING_CACHES = ("digests", "hub", "hub-commits", "ipfs", "tasks")


class Swept(Record):
    bytes: int
    """A file with another hard link that stays frees nothing, and is not counted."""
    paths: tuple[Path, ...]
    releases: dict[str, list[int]]
    """Those that lose their weights."""


def sweep(home: Home, keep: Mapping[str, int], days: float | None, *, dry_run: bool) -> Swept:
    """`keep` says how many releases keep their weights. A recipe that it omits keeps all."""
    store, trash = Store(home.store), home.store / "trash"
    with store.sweep_lock():
        holds = active_holds(home)
        in_use = {name for hold in holds for name in hold.recipes}
        keep = {name: count for name, count in keep.items() if name not in in_use}
        registries = {path.name: Registry(path) for path in _folders_in(home.releases)}
        snapshots = {name: registry.snapshot() for name, registry in registries.items()}
        kept = _kept(home, snapshots, keep)
        dropped = {
            name: _dropped(kept[name], keep.get(name), snapshots[name]) for name in snapshots
        }
        for name, registry in registries.items() if not dry_run else ():
            registry.prune(partial(_dropped, kept[name], keep.get(name)))
            dropped[name] &= set(registry.snapshot().state.pruned)
        needed = needed_entries(home, snapshots, kept)
        paths = [
            *(path for path in _idle(home, days, holds) if path not in needed),
            *(
                path
                for name, registry in registries.items()
                for number in {*dropped[name], *snapshots[name].state.pruned}
                for path in registry.folder(number).rglob(f"*{TENSORS}")
                if name not in in_use
            ),
        ]
        releases = {name: sorted(numbers) for name, numbers in dropped.items() if numbers}
        swept = Swept(bytes=_freed(paths), paths=tuple(paths), releases=releases)
        if dry_run:
            return swept
        for path in paths:
            _discard(path, trash)
        for lock in (store.root / "locks").glob("*.lock") if not holds else ():
            lock.unlink(missing_ok=True)
    for path in _folders_in(trash):
        shutil.rmtree(path, ignore_errors=True)
    return swept


def _idle(home: Home, days: float | None, holds: Sequence[Hold]) -> Iterator[Path]:
    """What has gone unused for long enough, and since before any running run began."""
    store = Store(home.store)
    for paths, default_days in ((_results(store), 0), (_comforts(home), DEFAULT_DAYS)):
        age = (default_days if days is None else days) * 86400
        before = min([time.time() - age, *(hold.since for hold in holds)])
        yield from (path for path in paths if _unused(path, before))
    yield from (p for p in _folders_in(store.root / "scratch") if not is_held(store.lock(p.name)))


def _kept(
    home: Home, snapshots: Mapping[str, Snapshot], keep: Mapping[str, int]
) -> dict[str, set[int]]:
    kept = {name: kept_releases(each, keep.get(name)) for name, each in snapshots.items()}
    releases = [r for name, s in snapshots.items() for r in s.releases if r.number in kept[name]]
    for name, number in built_upon(releases, home):
        kept.setdefault(name, set()).add(number)
    return kept


def _dropped(kept: set[int], newest: int | None, snapshot: Snapshot) -> set[int]:
    whole = {release.number for release in snapshot.releases if snapshot.has_weights(release)}
    return whole - kept - kept_releases(snapshot, newest)


def _results(store: Store) -> Iterator[Path]:
    for kind in RESULTS:
        yield from _folders_in(store.root / kind)


def _comforts(home: Home) -> Iterator[Path]:
    others = {*RESULTS, "cache", "locks", "scratch", "trash"}
    kinds = [path for path in _folders_in(home.store) if path.name not in others]
    caches = [path for path in _folders_in(home.store / "cache") if path.name not in LASTING_CACHES]
    refusals = home.recipes.glob("*/refused_warm_starts/*")
    for folder in (*kinds, *caches, home.logs):
        yield from _folders_in(folder)
    yield from (path for path in refusals if not (home.store / "checkpoint" / path.name).exists())
    yield from home.releases.glob("*/.uncounted-*")


def _unused(path: Path, since: float) -> bool:
    try:
        return path.stat().st_mtime < since
    except FileNotFoundError:
        return False


def _discard(path: Path, trash: Path) -> None:
    """A folder leaves by one rename, so that no half of it is ever seen."""
    with suppress(FileNotFoundError):
        if not path.is_dir():
            return path.unlink()
        try:
            trash.mkdir(exist_ok=True)
            path.rename(trash / uuid.uuid4().hex)
        except OSError:  # A full disk, or a folder on another one.
            shutil.rmtree(path)


def _freed(paths: Iterable[Path]) -> int:
    stats: dict[int, os.stat_result] = {}
    links: Counter[int] = Counter()
    for file in (f for path in paths for f in (files_under(path) if path.is_dir() else [path])):
        with suppress(FileNotFoundError):
            stat = file.lstat()
            stats[stat.st_ino] = stat
            links[stat.st_ino] += 1
    return sum(stat.st_size for inode, stat in stats.items() if links[inode] >= stat.st_nlink)


def _folders_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if path.is_dir())
