"""Stopping on SIGTERM or Ctrl-C at a moment when the state is whole."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Interrupted(BaseException):
    """Not an Exception, so that no library's or reward's handler swallows it."""


class Interruption:
    """A signal only sets a flag, except where the work in hand can be dropped.

    A step on a CPU can outlast the seconds that a stopping worker is given. Until the optimizer
    moves the weights it has changed nothing, so it is dropped, and done again after resuming.
    Ranks cannot drop it at the same point, so they finish it, and `agree` before the next.
    """

    def __init__(self, agree: Callable[[bool], bool] | None = None) -> None:
        self._agree = agree
        self.asked = self._droppable = False

    @contextmanager
    def droppable(self) -> Iterator[None]:
        self._droppable = self._agree is None
        try:
            self.check()
            yield
        finally:
            self._droppable = False

    def check(self) -> None:
        if self._agree(self.asked) if self._agree else self.asked:
            self._droppable = False
            raise Interrupted

    def on_signal(self, *_: object) -> None:
        self.asked = True
        if self._droppable:
            self.check()
