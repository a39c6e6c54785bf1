"""Expected failures. Each is shown as its message alone and sets the command's exit code."""

import errno
from collections.abc import Sequence
from typing import ClassVar

from xtrain_dagster.base.retrying import causes, is_transient, wait_asked

NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
# safetensors, torch and SQLite report a full disk in words only.
NO_ROOM_WORDS = ("No space left on device", "Disk quota exceeded", "database or disk is full")
MOST_ROWS = 2000


class XtrainError(Exception):
    """The message says what happened, where, and what to do."""

    exit_code: ClassVar[int] = 1
    transient = False
    """Whether the same run may well succeed later, as after a network fault."""
    retry_after: float = 0
    """The seconds for which the service behind it wants no request."""
    rows: tuple[str, ...] = ()
    """The ids of rows that are at fault, by which `data.quarantine` finds their file."""


class StageError(XtrainError):
    """A stage could not finish."""


class TransientError(StageError):
    """A stage could not finish this time."""

    transient = True


class UsageError(XtrainError):
    """The recipe, the data or the command is wrong."""

    exit_code = 2


class GateRefusedError(XtrainError):
    """The weights did not pass the gate, or nothing proves that they did."""

    exit_code = 3


def refusal_of(rows: Sequence[str], message: str) -> UsageError:
    """Of many rows it keeps an even sample."""
    error = UsageError(message)
    error.rows = (*rows[:: len(rows) // MOST_ROWS + 1],)
    return error


def error_for(
    exit_code: int, message: str, *, transient: bool = False, retry_after: float = 0
) -> XtrainError:
    """Rebuild an error that crossed a process boundary."""
    kinds = {kind.exit_code: kind for kind in (StageError, UsageError, GateRefusedError)}
    error = kinds[exit_code](message)
    error.transient, error.retry_after = transient, retry_after
    return error


def service_failure(
    error: Exception, what: str, advice: str = "", lasting: type[XtrainError] = UsageError
) -> XtrainError:
    """For a request that has been given up. `advice` is for a fault that will not go away."""
    if is_disk_full(error):
        return as_expected(error)
    if not is_transient(error):
        return lasting(f"{what} {advice}".strip())
    seconds = wait_asked(error)
    when = f"in {seconds:,.0f} seconds, as the server asks" if seconds else "later"
    failure = TransientError(f"{what} Try again {when}.")
    failure.retry_after = seconds
    return failure


def as_expected(error: Exception) -> XtrainError:
    """Any failure as a short message. The traceback of a surprise belongs in a log."""
    if is_disk_full(error):
        return TransientError(
            "The disk is full. All that was finished is kept: free some space, for example with "
            "xtrain gc, and run again."
        )
    surprise = StageError(f"{type(error).__name__}: {str(error).strip():.600}")
    failure = error if isinstance(error, XtrainError) else surprise
    failure.transient = failure.transient or is_transient(error)
    failure.retry_after = wait_asked(error) if failure.transient else 0
    return failure


def cause_of(error: Exception) -> str:
    """A library's error in one line, to stand inside a sentence."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def is_disk_full(error: BaseException) -> bool:
    return any(
        getattr(cause, "errno", None) in NO_ROOM
        # SQLite calls it a "disk I/O error" when there is no room for its journal's index.
        or getattr(cause, "sqlite_errorname", None) == "SQLITE_IOERR_SHMSIZE"
        or (not isinstance(cause, XtrainError) and any(w in str(cause) for w in NO_ROOM_WORDS))
        for cause in causes(error)
    )
