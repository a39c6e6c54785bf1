"""Keeps two runs from paying for the same request at the same time."""

import fcntl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

POLL_SECONDS = 0.05


class Claims:
    """A request's claim is a lock on one byte of an empty file, so it ends with its process."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("ab")

    @contextmanager
    def claim(self, key: str, sleep: Callable[[float], None]) -> Iterator[None]:
        place = int(key[:15], 16)
        while not self._take(place):
            sleep(POLL_SECONDS)
        try:
            yield
        finally:
            fcntl.lockf(self._file, fcntl.LOCK_UN, 1, place)

    def close(self) -> None:
        self._file.close()

    def _take(self, place: int) -> bool:
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, place)
        except (BlockingIOError, PermissionError):
            return False
        return True
