import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.waiting import has_ended, wait_for
from xtrain_dagster.base.processes import (
    GracefulStop,
    WatchedProcess,
    ends_within,
    on_stop_signals,
    output_of,
    python_module,
    setting_variables,
)

# It notes each signal that asks it to stop, and carries on.
STUBBORN = """
import os, pathlib, signal, time
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda number, _: pathlib.Path(signal.Signals(number).name).touch())
pathlib.Path("pid").write_text(str(os.getpid()))
time.sleep(60)
"""


def python(source):
    return [sys.executable, "-c", source]


def starts_stubborn(new_session=False):
    start = f"subprocess.Popen({python(STUBBORN)}, start_new_session={new_session})"
    return python(f"import subprocess; {start}.wait()")


def stubborn_pid():
    return int(wait_for(lambda: Path("pid").exists() and Path("pid").read_text(), 20))


def watcher_of(child):
    (watcher,) = (p for p in psutil.Process().children() if str(child.pid) in p.cmdline())
    return watcher


@pytest.mark.parametrize("scope", ["group", "tree"])
def test_a_grandchild_ends_and_the_clean_up_runs_after_the_parent_is_killed(scope):
    parent = f"""
import os
from xtrain_dagster.base.processes import WatchedProcess
command = {starts_stubborn(new_session=scope == "tree")}
child = WatchedProcess(command, os.environ, scope={scope!r}, clean_up=["touch", "clean"])
print(flush=True)
child.wait()
"""
    with subprocess.Popen(python(parent), stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        grandchild = stubborn_pid()
        process.kill()
    wait_for(lambda: has_ended(grandchild) and Path("clean").exists(), 20)
    assert not Path("SIGINT").exists()


def test_a_group_is_interrupted_and_killed_only_after_its_grace():
    with WatchedProcess(starts_stubborn(), os.environ, grace_seconds=1, stderr=subprocess.DEVNULL):
        grandchild, began = stubborn_pid(), time.monotonic()
    assert time.monotonic() - began >= 1
    assert Path("SIGINT").exists()
    wait_for(lambda: has_ended(grandchild), 5)


def test_a_group_that_has_ended_is_not_waited_for_and_keeps_its_status():
    began = time.monotonic()
    with WatchedProcess(python("exit(3)"), os.environ, grace_seconds=60) as child:
        assert ends_within(child, 20)
    child.stop()
    assert child.returncode == 3
    assert time.monotonic() - began < 30


def test_a_group_is_stopped_even_if_its_watcher_was_killed():
    with WatchedProcess(starts_stubborn(), os.environ) as child:
        grandchild = stubborn_pid()
        watcher_of(child).kill()
    wait_for(lambda: has_ended(grandchild), 5)


def test_the_watcher_sees_no_secret_that_is_kept_from_the_child(monkeypatch):
    environment = dict(os.environ)
    monkeypatch.setenv("A_SECRET", "hidden")
    with WatchedProcess(python(STUBBORN), environment) as child:
        stubborn_pid()
        seen = watcher_of(child).environ()
    assert "PATH" in seen
    assert "A_SECRET" not in seen


def test_a_graceful_stop_terminates_first_and_kills_after_the_grace():
    with subprocess.Popen(python(STUBBORN), process_group=0) as child:
        stop, group, began = GracefulStop(1), stubborn_pid(), time.monotonic()
        while not ends_within(child, 0.05):
            stop.advance(group)
    assert time.monotonic() - began >= 1
    assert (Path("SIGTERM").exists(), child.returncode) == (True, -signal.SIGKILL)


def test_a_command_that_is_absent_fails_or_hangs_has_no_output():
    assert output_of(python("print('yes')"), 20) == "yes\n"
    assert output_of(["./absent"], 20) is None
    assert output_of(python("print('half'); exit(1)"), 20) is None
    assert output_of(python("import time; time.sleep(60)"), 0.1) is None


def test_a_file_in_the_working_directory_does_not_shadow_a_module(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    Path("this.py").write_text("print('shadowed')")
    assert "Zen of Python" in output_of(python_module("this"), 20)


def test_stop_signals_are_handled_only_within_the_block():
    heard, before = [], signal.getsignal(signal.SIGTERM)
    with on_stop_signals(lambda number, _: heard.append(number)):
        signal.raise_signal(signal.SIGTERM)
    assert (heard, signal.getsignal(signal.SIGTERM)) == ([signal.SIGTERM], before)


def test_variables_set_for_a_block_are_as_before_after_it_fails(monkeypatch):
    monkeypatch.setenv("WAS_SET", "old")
    with suppress(KeyError), setting_variables({"WAS_SET": "new", "WAS_ABSENT": "new"}):
        assert os.environ["WAS_SET"] == os.environ["WAS_ABSENT"] == "new"
        raise KeyError
    assert (os.environ["WAS_SET"], os.environ.get("WAS_ABSENT")) == ("old", None)
