import time

import pytest

from xtrain_dagster.base.errors import StageError
from xtrain_dagster.stages.scaling.clock import CLOCK, Clock, ClockState, watchdog_seconds


def test_the_watchdog_allows_a_twentieth_more_and_ten_seconds():
    assert watchdog_seconds(200) == 220


def test_a_run_that_finishes_late_has_timed_out_with_all_its_losses(tmp_path, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    ClockState(seconds=400, val_losses=(5.0,)).write(tmp_path / CLOCK)  # An interrupted attempt's.
    with (clock := Clock(tmp_path, 1000)).running():
        now[0] = 600
        clock.check([5.0, 4.0])
        now[0] = 601
        with pytest.raises(StageError):
            clock.check([5.0, 4.0, 3.0])
    assert ClockState.of(tmp_path) == ClockState(seconds=1001, val_losses=(5, 4, 3), timed_out=True)
