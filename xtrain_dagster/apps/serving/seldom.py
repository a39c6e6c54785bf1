"""A fault that every request meets must not flood the terminal."""

import time

REPEAT_SECONDS = 600


class Seldom:
    def __init__(self) -> None:
        self._next = 0.0

    def is_due(self) -> bool:
        """True at first, and then once in `REPEAT_SECONDS`."""
        if is_due := (now := time.monotonic()) >= self._next:
            self._next = now + REPEAT_SECONDS
        return is_due
