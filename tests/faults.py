"""Making each file operation of an action fail in turn, in a forked process."""

import errno
import os
import shutil
import signal
import sys
import traceback
from itertools import count

from xtrain_dagster.base.errors import XtrainError, is_disk_full

NEEDS_ROOM = {"os.mkdir", "os.link", "os.symlink", "os.rename", "os.fsync", "shutil.copyfile"}
CHANGES = NEEDS_ROOM | {"os.remove", "os.rmdir", "os.utime", "os.truncate"}
FAULTLESS, STRUCK = 0, 70


class Fault:
    """It strikes at the `nth` change to the disk. A full disk then stays full."""

    def __init__(self, kind, nth):
        self.kind, self.left, self.is_armed = kind, nth, False

    def hear(self, event, arguments):
        if event == "open":  # Opening what exists takes no room, and a lock's file often does.
            path, _, flags = arguments
            writes = not isinstance(path, int) and flags & (os.O_WRONLY | os.O_RDWR)
            needs_room = writes and (flags & os.O_TRUNC or not os.path.exists(path))
            changes = needs_room
        elif event == "os.mkdir":
            changes = needs_room = not os.path.exists(arguments[0])
        else:
            changes, needs_room = event in CHANGES, event in NEEDS_ROOM
        if not self.is_armed or not (changes if self.kind == "kill" else needs_room):
            return
        self.left -= 1
        if self.left < 0 and self.kind == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.left < 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def each_fault(kind, home, action, *, armed=True):
    """Yields after each failure of `action(fault)`, which always begins on the same home."""
    saved = home.with_name("before the fault")
    _copy(home, saved)
    for nth in count():
        shutil.rmtree(home)
        _copy(saved, home)
        status = _attempt(Fault(kind, nth), action, armed)
        if status == FAULTLESS:
            assert nth > 3, "hardly any operation was seen"
            return
        assert status == (-signal.SIGKILL if kind == "kill" else STRUCK), f"at operation {nth}"
        yield nth


def _attempt(fault, action, armed):
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    status, fsync = 1, os.fsync
    try:
        # Python announces no write, and a file system may report a full disk as late as this.
        os.fsync = lambda descriptor: sys.audit("os.fsync") or fsync(descriptor)
        sys.dont_write_bytecode, fault.is_armed = True, armed
        sys.addaudithook(fault.hear)
        try:
            action(fault)
        except (OSError, XtrainError) as error:
            if not is_disk_full(error):
                raise
        status = STRUCK if fault.left < 0 else FAULTLESS
    except BaseException:
        fault.is_armed = False
        traceback.print_exc()
        sys.stderr.flush()
    finally:
        os._exit(status)


def _copy(source, target):
    """Files that were hard links to one another stay so."""
    copies = {}

    def copy(old, new):
        first = copies.setdefault(os.stat(old).st_ino, new)
        shutil.copy2(old, new) if first == new else os.link(first, new)

    shutil.copytree(source, target, symlinks=True, copy_function=copy)
