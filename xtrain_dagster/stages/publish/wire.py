"""One HTTP request to a destination, and what its failure says about trying again."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import httpx2

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.retrying import (
    is_safe_to_repeat,
    is_transient,
    is_transient_status,
    is_unanswered_status,
    wait_in,
)
from xtrain_dagster.core.stage import Reporter


@dataclass(eq=False)
class SendError(Exception):
    cause: str
    transient: bool = False
    unanswered: bool = False
    """The request left, and nothing says what became of it."""
    status: int | None = None
    retry_after: float = 0

    def __str__(self) -> str:
        return self.cause


def call(method: str, url: str, timeout: float | httpx2.Timeout, **options: Any) -> httpx2.Response:
    """A successful response. Redirects are not followed, since a key would go along."""
    try:
        response = httpx2.request(method, url, timeout=timeout, **options)
    except httpx2.RequestError as error:
        raise transport_error(error) from None
    if not response.is_success:
        raise status_error(response)
    return response


def json_object(response: httpx2.Response) -> dict[str, Any]:
    try:
        answer = response.json()
    except ValueError:
        answer = None
    if not isinstance(answer, dict):
        raise SendError(f"its answer is no JSON object: {_excerpt(response)}", unanswered=True)
    return answer


def transport_error(error: httpx2.RequestError) -> SendError:
    cause = f"{type(error).__name__}: {error}".rstrip(": ")
    # An answer that cannot be unpacked may be whole the next time.
    transient = is_transient(error) or isinstance(error, httpx2.DecodingError)
    return SendError(cause, transient, unanswered=transient and not is_safe_to_repeat(error))


def status_error(response: httpx2.Response) -> SendError:
    status = response.status_code
    advice = {401: " Check the key.", 403: " Check what the key may do."}.get(status, "")
    return SendError(
        f"HTTP {status} {_excerpt(response)}{advice}".strip(),
        transient=is_transient_status(status),
        unanswered=is_unanswered_status(status),
        status=status,
        retry_after=wait_in(response.headers),
    )


def with_progress(
    pieces: Iterable[bytes], size: int, reporter: Reporter, destination: str
) -> Iterator[bytes]:
    sent = 0
    for piece in pieces:
        yield piece
        sent += len(piece)
        reporter.progress(sent, size, f"bytes to {destination}")


def is_worth_retrying(error: BaseException) -> bool:
    return isinstance(error, SendError) and error.transient


def require_url(url: str, place: str) -> None:
    """The message leaves the address out, as it may hold a key."""
    try:
        parsed = httpx2.URL(url)
    except httpx2.InvalidURL:
        parsed = httpx2.URL()
    if parsed.scheme not in ("http", "https") or not parsed.host:
        raise UsageError(f"{place} must be an address that begins with https:// or http://.")


def _excerpt(response: httpx2.Response) -> str:
    """Whole words only: half a key that the server repeated would get past the scrubbing."""
    words = response.read()[:2000].decode(errors="replace").split()
    text = " ".join(words)
    return text if len(text) <= 300 else f"{text[:300].rpartition(' ')[0]} …"
