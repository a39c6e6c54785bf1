"""What one server has captured and lost, for its terminal, its `/health` and `xtrain status`."""

import threading
from collections.abc import Callable
from contextlib import suppress

from xtrain_dagster.apps.serving.seldom import Seldom
from xtrain_dagster.base.errors import XtrainError
from xtrain_dagster.base.home import Home
from xtrain_dagster.inference.process import Json
from xtrain_dagster.traffic.losses import note_loss


class Tally:
    """Any thread may count. Only `report` writes, and only one thread may call it."""

    def __init__(self, home: Home, recipe: str, say: Callable[[str], None]) -> None:
        self._home, self._recipe, self._say = home, recipe, say
        self._lock = threading.Lock()
        self.kept = self.lost = 0
        self._cause, self._is_losing = "", False
        self._noted = (0, False)
        self._said, self._warning, self._has_warned = 0, Seldom(), False

    def keep(self, requests: int) -> None:
        with self._lock:
            self.kept, self._is_losing = self.kept + requests, False

    def lose(self, requests: int, cause: str) -> None:
        with self._lock:
            self.lost, self._cause, self._is_losing = self.lost + requests, cause, True

    def as_json(self) -> Json:
        problem = self._cause if self._is_losing else None
        return {"kept": self.kept, "lost": self.lost, "problem": problem}

    def report(self, *, is_last: bool) -> None:
        with self._lock:
            lost, cause, is_losing = self.lost, self._cause, self._is_losing
        if (lost, is_losing) != self._noted:
            with suppress(OSError, XtrainError):  # It is tried again with the next report.
                new = lost - self._noted[0]
                note_loss(self._home, self._recipe, new, cause, has_resumed=not is_losing)
                self._noted = (lost, is_losing)
        if lost > self._said and (is_last or self._warning.is_due()):
            self._say(f"Requests are answered, but not captured ({lost:,} so far): {cause}.")
            self._said, self._has_warned = lost, True
        if self._has_warned and not is_losing:
            self._say(f"Capture has resumed. Requests lost so far: {lost:,}.")
            self._said, self._has_warned = lost, False
