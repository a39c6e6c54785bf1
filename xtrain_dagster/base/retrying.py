"""The one policy for outside services: what is transient, and how long to wait before a new try."""

import errno
import math
import re
import socket
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from tenacity import RetryCallState

T = TypeVar("T")

NOT_NOW = (408, 425, 429, 503)
"""The server did not carry the request out, and may later."""
NOT_IMPLEMENTED = (501, 505)
OUT_OF_REACH = (errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH, errno.ESTALE)
# By name, since the libraries share no base class and most are not loaded.
NEVER_SENT = {"ConnectError", "ConnectTimeout", "PoolTimeout", "ProxyError"}
TRANSPORT_ERRORS = {
    *("ConnectionError", "TimeoutError", "URLError", "IncompleteRead", "BadStatusLine"),
    "TransportError",  # httpx
    *("ClientConnectionError", "ClientPayloadError"),  # aiohttp
    *("HTTPClientError", "IncompleteReadError"),  # botocore
    *("MaxRetryError", "ProtocolError", "SSLError"),  # urllib3
}
MALFORMED_REQUESTS = {"UnsupportedProtocol", "LocalProtocolError"}
"""httpx counts these among its transport errors."""
LONGEST_RETRY_AFTER = 86400

_not_before: dict[str, float] = {}
"""By service. A sensor's process lives on from tick to tick, and must keep the wait too."""


def is_transient_status(status: int) -> bool:
    return status in NOT_NOW or (status >= 500 and status not in NOT_IMPLEMENTED)


def is_transient(error: BaseException) -> bool:
    """Whether a network fault or a busy server lies behind this error."""
    if getattr(error, "transient", False):
        return True
    for cause in causes(error):
        if status := _answer(cause)[0]:
            return is_transient_status(status)
        if _kinds(cause) & MALFORMED_REQUESTS:
            return False
        if isinstance(cause, socket.gaierror) or _kinds(cause) & TRANSPORT_ERRORS:
            return True
        if getattr(cause, "errno", None) in OUT_OF_REACH:
            return True
    return False


def is_busy(error: BaseException) -> bool:
    """Transient, and the server said so. A machine with no network is not kept waiting."""
    return is_transient_status(status_of(error) or 0)


def is_unanswered_status(status: int) -> bool:
    """A server can fail after it has stored a request, and a gateway does not know what it did."""
    return is_transient_status(status) and status not in NOT_NOW


def is_safe_to_repeat(error: BaseException) -> bool:
    """Transient, and the request was not carried out."""
    return status_of(error) in NOT_NOW or bool(_kinds(error) & NEVER_SENT)


def status_of(error: BaseException) -> int | None:
    return next((status for status, _ in map(_answer, causes(error)) if status), None)


def wait_asked(error: BaseException) -> float:
    """The seconds for which the server behind this error wants no request."""
    for cause in causes(error):
        if seconds := getattr(cause, "retry_after", 0) or wait_in(_answer(cause)[1]):
            return seconds
    return 0


def wait_in(headers: Any) -> float:
    named = {name.lower(): value for name, value in (headers or {}).items()}
    # The Hub gives its wait in `RateLimit`: r requests remain for the next t seconds.
    spent = re.search(r";\s*r=0\s*;\s*t=(\d+)", named.get("ratelimit", ""))
    return retry_after(named.get("retry-after") or (spent[1] if spent else ""))


def retry_after(header: str) -> float:
    """In seconds. The header holds those, or a date."""
    try:
        seconds = float(header)
    except ValueError:
        try:
            moment = parsedate_to_datetime(header)
        except (ValueError, OverflowError):
            return 0
        seconds = (moment.replace(tzinfo=moment.tzinfo or UTC) - datetime.now(UTC)).total_seconds()
    return min(max(seconds, 0), LONGEST_RETRY_AFTER) if math.isfinite(seconds) else 0


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """`raise ... from None` hides a cause from the traceback only."""
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


@dataclass(eq=False)
class TooSoonError(Exception):
    retry_after: float
    transient = True

    def __str__(self) -> str:
        return "it has asked for a pause"


@dataclass(frozen=True)
class Backoff:
    pauses: Sequence[float]
    """Before each new try. A longer wait that the server asks for goes first."""
    longest_wait: float = 300
    """A run holds its recipe's lock, so it leaves a longer wait to a later run."""
    at_least_seconds: float = 0
    """The last pause is repeated until this much time has passed."""
    when: Callable[[BaseException], bool] = is_transient

    def pause(self, tries: int, asked: float) -> float:
        """After this many tries have failed."""
        return max([asked, *self.pauses[:tries][-1:]])

    def call(
        self,
        request: Callable[[], T],
        service: str | None = None,
        announce: Callable[[BaseException, float], None] | None = None,
    ) -> T:
        """Raises the last try's error. A wait that `service` asks for binds later calls too."""
        from tenacity import Retrying

        def attempt() -> T:
            with _keeping_waits(service):
                return request()

        def tell(state: "RetryCallState") -> None:
            if announce:
                announce(_error_of(state), state.upcoming_sleep)

        return Retrying(**self._rules(), before_sleep=tell)(attempt)

    async def call_async(self, request: Callable[[], Awaitable[T]], service: str) -> T:
        from tenacity import AsyncRetrying

        async def attempt() -> T:
            with _keeping_waits(service):
                return await request()

        return await AsyncRetrying(**self._rules())(attempt)

    def _rules(self) -> dict[str, Any]:
        from tenacity import retry_if_exception

        def is_worth_waiting_for(error: BaseException) -> bool:
            wanted = isinstance(error, TooSoonError) or self.when(error)
            return (
                isinstance(error, Exception) and wanted and wait_asked(error) <= self.longest_wait
            )

        def is_over(state: "RetryCallState") -> bool:
            if self.at_least_seconds:
                return (state.seconds_since_start or 0) >= self.at_least_seconds
            return state.attempt_number > len(self.pauses)

        return {
            "retry": retry_if_exception(is_worth_waiting_for),
            "wait": lambda state: self.pause(state.attempt_number, wait_asked(_error_of(state))),
            "stop": is_over,
            "reraise": True,
        }


LOOKUP = Backoff((0.5, 1, 3), longest_wait=10)
"""For a question that a sensor's tick, a person or a buyer waits on."""
TRANSFER = Backoff((1, 4, 15))
CLUSTER = Backoff((1, 2, 4, 8, 15), at_least_seconds=600)
"""An upgrade of the control plane must not end a day of training."""
ASKING = Backoff((0.05, 0.05, 0.1, 0.1, 0.2, 0.2, 0.5, 0.5, 1, 1, 1, 1, 2, 2, 2, 2))
"""For each of thousands of requests to a model. Even where 4 in 10 fail, all get through."""
OUTBOX = Backoff((0, 0, 0, 0, 60, 300, 900))
"""For alerts, which are looked at on each tick and never slept on."""
ONCE = Backoff(())


@contextmanager
def _keeping_waits(service: str | None) -> Iterator[None]:
    if service and (left := _not_before.get(service, 0) - time.monotonic()) > 0:
        raise TooSoonError(left)
    try:
        yield
    except Exception as error:
        if service and is_transient(error) and (seconds := wait_asked(error)):
            _not_before[service] = time.monotonic() + seconds
        raise


def _error_of(state: "RetryCallState") -> BaseException:
    error = state.outcome.exception() if state.outcome else None
    assert error is not None, "only a failed try is repeated"
    return error


def _kinds(error: BaseException) -> set[str]:
    return {kind.__name__ for kind in type(error).__mro__}


def _answer(error: BaseException) -> tuple[int | None, Any]:
    """The failing status and the headers, wherever this error's library keeps them."""
    holder = getattr(error, "response", None)
    if isinstance(holder, dict):  # botocore
        facts = holder.get("ResponseMetadata", {})
        status, headers = facts.get("HTTPStatusCode"), facts.get("HTTPHeaders")
    else:
        holder = error if holder is None else holder
        found = (getattr(holder, name, None) for name in ("status_code", "status", "code"))
        status = next((each for each in found if each is not None), None)
        headers = getattr(holder, "headers", None)
    return (status, headers) if isinstance(status, int) and 300 <= status < 600 else (None, None)
