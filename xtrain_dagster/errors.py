"""Expected failures. Each is shown as its message alone and sets the command's exit code."""

import errno
import socket
from collections.abc import Iterator
from typing import ClassVar

NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
# safetensors, torch and SQLite report a full disk in words only.
NO_ROOM_WORDS = ("No space left on device", "Disk quota exceeded", "database or disk is full")
OUT_OF_REACH = (errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH, errno.ESTALE)
# The network errors of httpx, aiohttp and botocore, which share no base class.
TRANSPORT_ERRORS = {"TransportError", "ClientConnectionError", "ConnectionError", "HTTPClientError"}


class XtrainError(Exception):
    """The message says what happened, where, and what to do."""

    exit_code: ClassVar[int] = 1
    passing = False
    """Whether the same run may well succeed later, as after a network fault."""


class StageError(XtrainError):
    """A stage could not finish."""


class PassingError(StageError):
    """A stage could not finish this time."""

    passing = True


class UsageError(XtrainError):
    """The recipe, the data or the command is wrong."""

    exit_code = 2


class GateRefusedError(XtrainError):
    """The weights did not pass the gate, or nothing proves that they did."""

    exit_code = 3


def error_for(exit_code: int, message: str, *, passing: bool = False) -> XtrainError:
    """Rebuild an error that crossed a process boundary."""
    kinds = {kind.exit_code: kind for kind in (StageError, UsageError, GateRefusedError)}
    error = kinds[exit_code](message)
    error.passing = passing
    return error


def as_expected(error: Exception) -> XtrainError:
    """Any failure as a short message. The traceback of a surprise belongs in a log."""
    if is_disk_full(error):
        return PassingError(
            "The disk is full. All that was finished is kept: free some space, for example with "
            "xtrain gc, and run again."
        )
    surprise = StageError(f"{type(error).__name__}: {str(error).strip():.600}")
    failure = error if isinstance(error, XtrainError) else surprise
    failure.passing = failure.passing or may_pass(error)
    return failure


def cause_of(error: Exception) -> str:
    """A library's error in one line, to stand inside a sentence."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def is_disk_full(error: BaseException) -> bool:
    return any(
        getattr(cause, "errno", None) in NO_ROOM
        or (not isinstance(cause, XtrainError) and any(w in str(cause) for w in NO_ROOM_WORDS))
        for cause in _causes(error)
    )


def may_pass(error: BaseException) -> bool:
    """Whether a network fault or a busy server lies behind this error."""
    for cause in _causes(error):
        status = getattr(getattr(cause, "response", cause), "status_code", None)
        status = status or getattr(cause, "status", None)
        if (
            isinstance(cause, TimeoutError | socket.gaierror)
            or getattr(cause, "errno", None) in OUT_OF_REACH
            or TRANSPORT_ERRORS & {kind.__name__ for kind in type(cause).__mro__}
            or (isinstance(status, int) and (status == 429 or status >= 500))
        ):
            return True
    return False


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """`raise ... from None` hides a cause from the traceback only."""
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
