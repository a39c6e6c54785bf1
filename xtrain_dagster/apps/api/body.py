"""Reading a request's body before a route sees it: JSON, and not too large."""

from dataclasses import dataclass

from pydantic_core import from_json
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from xtrain_dagster.base.charsets import decode
from xtrain_dagster.guard.middleware import error_reply

HEALTH = ("/health", "/v1/health")
SMALL_BODY_BYTES = 1 << 16


@dataclass
class JsonBody:
    app: ASGIApp
    max_body_bytes: int

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        try:
            body = await _read(Request(scope, receive), self.max_body_bytes)
        except ClientDisconnect:
            return None
        except HTTPException as error:
            return await error_reply(error.status_code, error.detail)(scope, receive, send)
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def again() -> Message:
            return unread.pop() if unread else await receive()

        # `curl -d` calls JSON a form. A browser's form does not get this far.
        headers = [pair for pair in scope["headers"] if pair[0] != b"content-type"]
        headers.append((b"content-type", b"application/json"))
        return await self.app({**scope, "headers": headers}, again, send)


async def _read(request: Request, limit: int) -> bytes:
    if request.scope["path"] in HEALTH:
        limit = min(limit, SMALL_BODY_BYTES)
    too_large = f"A request may hold {limit / 2**20:,.4g} MiB. Give a large data set by URL."
    if (size := request.headers.get("content-length", "")).isdecimal() and int(size) > limit:
        raise HTTPException(413, too_large)
    content = bytearray()
    async for chunk in request.stream():
        content += chunk
        if len(content) > limit:
            raise HTTPException(413, too_large)
    if len(content) > SMALL_BODY_BYTES:
        return await run_in_threadpool(_as_json, bytes(content))
    return _as_json(bytes(content)) if content else b""


def _as_json(content: bytes) -> bytes:
    """As UTF-8, and known to be JSON that can be stored and sent back."""
    try:
        body = decode(content).encode()
        from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise HTTPException(400, f"The body is not JSON: {error}.") from None
    return body
