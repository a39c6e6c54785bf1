"""Asking whether a file lock is taken."""

from filelock import FileLock


def is_held(lock: FileLock) -> bool:
    try:
        with lock.acquire(blocking=False):
            return False
    except TimeoutError:
        return True
