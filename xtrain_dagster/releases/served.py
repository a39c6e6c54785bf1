"""Which releases are being served. Each server locks a file, which a kill releases too."""

import uuid
from pathlib import Path

from filelock import FileLock

from xtrain_dagster.base.locks import is_held

HOLDS = ".served"


def hold_release(registry: Path, number: int) -> FileLock:
    lock = FileLock(registry / HOLDS / f"{number}-{uuid.uuid4().hex}.lock", thread_local=False)
    lock.acquire()
    return lock


def held_releases(registry: Path) -> set[int]:
    paths = (registry / HOLDS).glob("*.lock")
    return {int(path.name.partition("-")[0]) for path in paths if is_held(FileLock(path))}


def drop_ended_holds(registry: Path) -> None:
    """Call it with the registry's lock held, so that none is about to be taken."""
    for path in (registry / HOLDS).glob("*.lock"):
        if not is_held(FileLock(path)):
            path.unlink(missing_ok=True)
