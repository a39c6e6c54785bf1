"""Reading a request's body before a route sees it: JSON, and not too large."""

from dataclasses import dataclass

from pydantic_core import from_json
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from xtrain_dagster.base.charsets import decode

HEALTH = ("/health", "/v1/health")
SMALL_BODY_BYTES = 1 << 16


def error_reply(status: int, detail: str, headers: dict[str, str] | None = None) -> JSONResponse:
    text = detail.encode(errors="replace").decode()
    return JSONResponse({"error": {"detail": text}}, status, headers)


@dataclass
class JsonBody:
    app: ASGIApp
    max_body_bytes: int

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        request = Request(scope, receive)
        try:
            body = await self._body(request)
        except ClientDisconnect:
            return None
        if isinstance(body, JSONResponse):
            return await body(scope, receive, send)
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def again() -> Message:
            return unread.pop() if unread else await receive()

        # `curl -d` calls JSON a form. A browser's form does not get this far.
        headers = [pair for pair in scope["headers"] if pair[0] != b"content-type"]
        headers.append((b"content-type", b"application/json"))
        return await self.app({**scope, "headers": headers}, again, send)

    async def _body(self, request: Request) -> bytes | JSONResponse:
        """As UTF-8, and known to be JSON that can be stored and sent back."""
        limit, content = self.max_body_bytes, bytearray()
        limit = min(limit, SMALL_BODY_BYTES) if request.scope["path"] in HEALTH else limit
        size = request.headers.get("content-length", "")
        too_large = size.isdecimal() and int(size) > limit
        if not too_large:
            async for chunk in request.stream():
                content += chunk
                if too_large := len(content) > limit:
                    break
        if too_large:
            detail = f"A request may hold {limit / 2**20:,.4g} MiB. Give a large data set by URL."
            return error_reply(413, detail)
        try:
            if len(content) > SMALL_BODY_BYTES:
                return await run_in_threadpool(_as_json, bytes(content))
            return _as_json(bytes(content)) if content else b""
        except ValueError as error:
            return error_reply(400, f"The body is not JSON: {error}.")


def _as_json(content: bytes) -> bytes:
    body = decode(content).encode()
    from_json(body, allow_inf_nan=False)
    return body
