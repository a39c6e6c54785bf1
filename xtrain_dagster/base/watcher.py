"""The script that ends a `WatchedProcess` once standard input has a byte, or closes.

The pipe closes however the parent ends, so this works after a SIGKILL too.
"""

import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil


def end_group(leader: int, grace_seconds: float) -> None:
    original = _find(leader)
    os.read(0, 1)
    if _find(leader) not in (original, None):  # The group ended, and its id was given out again.
        return
    with suppress(ProcessLookupError, PermissionError):
        if grace_seconds:
            os.killpg(leader, signal.SIGINT)
        deadline = time.monotonic() + grace_seconds
        while time.monotonic() < deadline and _has_living_member(leader):
            time.sleep(0.2)
        os.killpg(leader, signal.SIGKILL)


def end_tree(pid: int) -> None:
    if (root := _find(pid)) is None:
        return
    tree, is_time = {root}, False
    while not is_time:
        is_time = bool(select.select([sys.stdin], [], [], 1)[0])
        # Once the root is dead they are no longer its children, so they are noted every second.
        with suppress(psutil.Error):
            tree.update(root.children(recursive=True))
    for process in tree:
        with suppress(psutil.Error):
            process.kill()


def _find(pid: int) -> psutil.Process | None:
    with suppress(psutil.Error):
        return psutil.Process(pid)
    return None


def _has_living_member(group: int) -> bool:
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if os.getpgid(pid) == group and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                return True
    return False


if __name__ == "__main__":
    # A service manager signals every process at once, and this one has to be the last.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    scope, child, grace, *clean_up = sys.argv[1:]
    if scope == "group":
        end_group(int(child), float(grace))
    else:
        end_tree(int(child))
    if clean_up:
        subprocess.run(clean_up, capture_output=True)
