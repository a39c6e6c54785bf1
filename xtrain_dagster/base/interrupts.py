"""Keeping Ctrl-C and SIGTERM out of code that cannot take an exception at any moment."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def held_back() -> Iterator[None]:
    """Deliver a signal only once this block has ended.

    Dagster turns a signal into an exception wherever the step is. Inside a write to its database,
    SQLAlchemy prints that with a traceback, and inside a finalizer it is lost altogether.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []
    before = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])


def quiet_about_interrupts() -> None:
    """For Dagster's own writes. SQLAlchemy raises the interrupt again after logging it."""
    logging.getLogger("sqlalchemy.pool.impl.NullPool").addFilter(_is_a_fault)


def _is_a_fault(record: logging.LogRecord) -> bool:
    return not record.exc_info or isinstance(record.exc_info[1], Exception)
