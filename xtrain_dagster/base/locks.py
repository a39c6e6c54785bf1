"""Asking whether a file lock is taken."""

import os

from filelock import FileLock


def is_held(lock: FileLock) -> bool:
    """It makes no file for the lock, since a full disk may have no room for one."""
    if not os.path.exists(lock.lock_file):
        return False
    try:
        with lock.acquire(blocking=False):
            return False
    except TimeoutError:
        return True
