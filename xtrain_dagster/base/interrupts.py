"""Keeping Ctrl-C and SIGTERM out of code that cannot take an exception at any moment."""

import logging
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from xtrain_dagster.base.processes import on_stop_signals


@contextmanager
def held_back() -> Iterator[None]:
    """Deliver a signal only once this block has ended.

    Dagster turns a signal into an exception wherever the step is. Inside a write to its database,
    SQLAlchemy prints that with a traceback, and inside a finalizer it is lost altogether.
    """
    received: list[int] = []
    try:
        with on_stop_signals(lambda number, _: received.append(number)):
            yield
    finally:
        if received:
            signal.raise_signal(received[0])


def quiet_about_interrupts() -> None:
    """For Dagster's own writes. SQLAlchemy raises the interrupt again after logging it."""
    logging.getLogger("sqlalchemy.pool.impl.NullPool").addFilter(_is_a_fault)


def _is_a_fault(record: logging.LogRecord) -> bool:
    return not record.exc_info or isinstance(record.exc_info[1], Exception)
