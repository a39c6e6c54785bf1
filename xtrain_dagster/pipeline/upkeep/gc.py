"""Freeing disk space: choose what nothing needs, and remove it."""

import os
import shutil
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from xtrain_dagster.base.errors import XtrainError, cause_of
from xtrain_dagster.base.files import discard, files_under
from xtrain_dagster.base.home import Home
from xtrain_dagster.base.record import Record
from xtrain_dagster.pipeline.upkeep.holds import active_holds
from xtrain_dagster.pipeline.upkeep.idle import folders_in, idle_paths
from xtrain_dagster.pipeline.upkeep.kept import Kept
from xtrain_dagster.releases.history import Snapshot
from xtrain_dagster.releases.registry import SCRATCH, Registry
from xtrain_dagster.releases.release import TENSORS
from xtrain_dagster.store.store import SEALED, Store


class Garbage(Record):
    bytes: int
    """A file with another hard link that stays frees nothing, and is not counted."""
    paths: tuple[Path, ...]
    releases: dict[str, list[int]]
    """Those that lose their weights."""
    notices: tuple[str, ...] = ()
    """What was left because of damage, and why."""


def collect_garbage(
    home: Home, keep: Mapping[str, int], days: float | None, *, dry_run: bool
) -> Garbage:
    """`keep` says how many releases keep their weights. A recipe that it omits keeps all."""
    store, trash = Store(home.store), home.store / "trash"
    with store.sweep_lock():
        holds = active_holds(home)
        running = {name for hold in holds for name in hold.recipes}
        registries = {path.name: Registry(path) for path in folders_in(home.releases)}
        kept = Kept(home, registries, {name: keep[name] for name in keep.keys() - running})
        idle = [
            path
            for path in idle_paths(home, days, holds)
            if path.with_name(path.name.removesuffix(SEALED)) not in kept.entries
            and path.parent not in [home.releases / name for name in kept.unreadable]
        ]
        dropped, tensors = {}, []
        for name in sorted(registries.keys() - running - kept.unreadable):
            registry, snapshot = registries[name], kept.snapshots[name]
            idle += registry.root.glob(SCRATCH)
            dropped[name] = kept.dropped(name, snapshot)
            tensors += _tensors(registry, {*dropped[name], *snapshot.state.pruned})
        files, left = _files([*idle, *tensors]), set()
        if not dry_run:
            for path in idle:
                discard(path, trash)
            for name, numbers in dropped.items():
                if problem := _prune(registries[name], partial(kept.dropped, name), trash):
                    kept.notices.append(problem)
                dropped[name] = {n for n in numbers if not _tensors(registries[name], {n})}
            left = {path for path in tensors if path.exists()}
        if not dry_run and not holds:
            for lock in (store.root / "locks").glob("*.lock"):
                lock.unlink(missing_ok=True)
    if not dry_run:
        _empty(trash)
    return Garbage(
        bytes=_freed([stat for path, stat in files.items() if path not in left]),
        paths=tuple(path for path in (*idle, *tensors) if path not in left),
        releases={name: sorted(numbers) for name, numbers in dropped.items() if numbers},
        notices=tuple(kept.notices),
    )


def _prune(registry: Registry, choose: Callable[[Snapshot], set[int]], trash: Path) -> str | None:
    """Says why it could not, since one recipe's trouble must not stop the others."""

    def remove(numbers: Iterable[int]) -> None:
        for path in _tensors(registry, numbers):
            path.unlink(missing_ok=True)

    def make_room(numbers: set[int]) -> None:
        _empty(trash)
        remove(numbers)

    try:
        remove(registry.inspect().state.pruned)  # What a killed gc left.
        registry.prune(choose, make_room)
        remove(registry.inspect().state.pruned)
    except (OSError, XtrainError) as error:
        return f"Pruning the releases of {registry.root.name} stopped: {cause_of(error)}."
    return None


def _tensors(registry: Registry, numbers: Iterable[int]) -> list[Path]:
    files = (path for number in numbers for path in registry.folder(number).rglob("*"))
    return sorted(path for path in files if path.suffix in TENSORS)


def _empty(trash: Path) -> None:
    for path in folders_in(trash):
        shutil.rmtree(path, ignore_errors=True)


def _files(paths: Iterable[Path]) -> dict[Path, os.stat_result]:
    stats = {}
    for file in (f for path in paths for f in (files_under(path) if path.is_dir() else [path])):
        with suppress(FileNotFoundError):
            stats[file] = file.lstat()
    return stats


def _freed(stats: Collection[os.stat_result]) -> int:
    links = Counter(stat.st_ino for stat in stats)
    gone = {stat.st_ino: stat.st_size for stat in stats if links[stat.st_ino] >= stat.st_nlink}
    return sum(gone.values())
