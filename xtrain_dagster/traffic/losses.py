"""The captures that servers could not keep.

A full disk takes no new file, so this one is made when capture starts, and overwritten in place.
"""

import fcntl
import json
import os
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import BinaryIO

from xtrain_dagster.base.home import Home
from xtrain_dagster.base.record import Stored

FILE_BYTES = 2048
CAUSE_CHARACTERS = 120
REMEMBERED = timedelta(days=1)


class Loss(Stored):
    """Of all of a recipe's servers. It ends once they have lost nothing for a day."""

    requests: int
    since: datetime
    last: datetime
    cause: str
    has_resumed: bool = False
    """Whether the server that lost the last one has kept one since."""

    def __str__(self) -> str:
        count = "1 request was" if self.requests == 1 else f"{self.requests:,} requests were"
        resumed = " Capture has resumed." if self.has_resumed else ""
        return f"{count} not captured since {self.since:%Y-%m-%d %H:%M} UTC: {self.cause}.{resumed}"


def recent_loss(home: Home, recipe: str) -> Loss | None:
    """It writes nothing and waits for no server."""
    with suppress(OSError):
        return _recent(_path(home, recipe).read_bytes())
    return None


def reserve_room(home: Home, recipe: str) -> None:
    """Raises OSError."""
    with _locked(home, recipe) as file:
        file.write(b" " * (FILE_BYTES - file.seek(0, os.SEEK_END)))


def note_loss(home: Home, recipe: str, requests: int, cause: str, *, has_resumed: bool) -> None:
    """`requests` are those since the last note. Raises OSError, also while another server notes."""
    with _locked(home, recipe) as file:
        now, earlier = datetime.now(UTC), _recent(file.read())
        if earlier is None and not requests:
            return
        earlier = earlier or Loss(requests=0, since=now, last=now, cause=cause)
        loss = Loss(
            requests=earlier.requests + requests,
            since=earlier.since,
            last=now if requests else earlier.last,
            cause=cause[:CAUSE_CHARACTERS],
            has_resumed=has_resumed,
        )
        file.seek(0)
        file.write(loss.as_text().encode().ljust(FILE_BYTES))


def _path(home: Home, recipe: str) -> Path:
    return home.traffic / recipe / "losses.json"


def _locked(home: Home, recipe: str) -> BinaryIO:
    """The lock is on the file itself, which filelock would empty."""
    path = _path(home, recipe)
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    file = os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        file.close()
        raise
    return file


def _recent(content: bytes) -> Loss | None:
    try:
        loss = Loss.from_stored(json.loads(content), "losses.json")
    except ValueError:  # It is blank until something is lost.
        return None
    return loss if datetime.now(UTC) - loss.last < REMEMBERED else None
