import logging
import signal

import pytest
import sqlalchemy

from xtrain_dagster.base.interrupts import held_back, quiet_about_interrupts


def test_a_signal_waits_for_the_end_of_the_block_and_is_not_lost():
    done = []

    def work():
        with held_back():
            signal.raise_signal(signal.SIGINT)
            done.append("the write")

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            work()
    finally:
        signal.signal(signal.SIGINT, before)
    assert done == ["the write"]


@pytest.mark.parametrize(("raised", "logged"), [(KeyboardInterrupt, 0), (OSError, 1)])
def test_closing_a_connection_logs_a_real_fault_and_not_an_interrupt(raised, logged, caplog):
    def fail(_):
        raise raised

    quiet_about_interrupts()
    engine = sqlalchemy.create_engine("sqlite://", poolclass=sqlalchemy.NullPool)
    connection = engine.connect()
    engine.dialect.do_close = fail
    with caplog.at_level(logging.ERROR), pytest.raises(KeyboardInterrupt):  # noqa: PT012
        connection.close()
        raise KeyboardInterrupt
    assert sum(each.name.startswith("sqlalchemy") for each in caplog.records) == logged
