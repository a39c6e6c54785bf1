"""What has gone unused for long enough to be removed."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from xtrain_dagster.base.home import Home
from xtrain_dagster.base.locks import is_held
from xtrain_dagster.pipeline.graph import STAGES
from xtrain_dagster.pipeline.upkeep.holds import Hold
from xtrain_dagster.stages.asking.stored_replies import REPLIES
from xtrain_dagster.stages.quantize.stages import EXPORT
from xtrain_dagster.stages.train.stages import CHECKPOINT
from xtrain_dagster.store.store import Store

DEFAULT_DAYS = 14
"""For what no release needs but a later run may reuse: caches, scores, states and logs."""
RESULTS = (*STAGES.stages, EXPORT)
# Small, and what lets a run go on while the Hub is out of reach.
LASTING_CACHES = ("digests", "hub", "hub-commits", "ipfs", "tasks")


def idle_paths(home: Home, days: float | None, holds: Sequence[Hold]) -> Iterator[Path]:
    """What has gone unused for long enough, and since before any running run began."""
    store = Store(home.store)
    results = [path for kind in RESULTS for path in folders_in(store.root / kind)]
    for paths, default_days in ((results, 0), (_caches_and_logs(home), DEFAULT_DAYS)):
        age = (default_days if days is None else days) * 86400
        before = min([time.time() - age, *(hold.since for hold in holds)])
        yield from (path for path in paths if _unused(path, before))
    yield from (p for p in folders_in(store.root / "scratch") if not is_held(store.lock(p.name)))


def _caches_and_logs(home: Home) -> Iterator[Path]:
    others = {*RESULTS, REPLIES, "cache", "locks", "scratch", "trash"}
    kinds = [path for path in folders_in(home.store) if path.name not in others]
    caches = [path for path in folders_in(home.store / "cache") if path.name not in LASTING_CACHES]
    for folder in (*kinds, *caches, home.logs):
        yield from folders_in(folder)
    for note in home.recipes.glob("*/refused_warm_starts/*"):
        if not (home.store / CHECKPOINT.name / note.name).exists():
            yield note
    yield from home.releases.glob("*/.uncounted-*")


def _unused(path: Path, since: float) -> bool:
    try:
        return path.stat().st_mtime < since
    except FileNotFoundError:
        return False


def folders_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if path.is_dir())
