"""An experiment's clock, on disk so that its time and losses outlast a killed worker."""

import faulthandler
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from xtrain_dagster.base.errors import StageError
from xtrain_dagster.base.record import Stored

CLOCK = "clock.json"
LONGEST_WATCH_SECONDS = 1e9
"""A timer overflows at some point beyond these thirty years."""


def watchdog_seconds(limit: float) -> float:
    return 1.05 * limit + 10


class ClockState(Stored):
    seconds: float = 0.0
    val_losses: tuple[float, ...] = ()
    ticking_since: float | None = None
    """When `seconds` was read, by the wall clock, unless the clock was stopped then."""
    timed_out: bool = False

    @classmethod
    def of(cls, state: Path) -> "ClockState":
        try:
            return cls.read(state / CLOCK)
        except (FileNotFoundError, ValueError):
            return cls()

    @property
    def seconds_now(self) -> float:
        since = self.ticking_since
        return self.seconds + (max(0.0, time.time() - since) if since else 0.0)


class Clock:
    """It goes on from where an interrupted attempt left it."""

    def __init__(self, state: Path, limit: float) -> None:
        self.state, self.limit = state, limit
        self.reading, self._origin = ClockState.of(state), 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        self._origin = time.monotonic() - self.reading.seconds
        left = watchdog_seconds(self.limit) - self.reading.seconds
        # This timer needs no interpreter lock, so it also ends a step that hangs in a driver.
        faulthandler.dump_traceback_later(
            min(max(left, 1), LONGEST_WATCH_SECONDS), exit=True, file=2
        )
        try:
            self.check(self.reading.val_losses)
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()
            self._note(ticking_since=None)

    def check(self, val_losses: Sequence[float]) -> None:
        self._note(val_losses=tuple(val_losses), ticking_since=time.time())
        if self.reading.seconds > self.limit:
            self.reading = self.reading.model_copy(update={"timed_out": True})
            raise StageError("The experiment ran out of time.")

    def _note(self, **changes: object) -> None:
        seconds = time.monotonic() - self._origin
        self.reading = self.reading.model_copy(update={"seconds": seconds, **changes})
        self.reading.write(self.state / CLOCK)
