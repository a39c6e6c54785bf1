"""The guard in front of an ASGI application that programs call."""

from collections.abc import Mapping
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from xtrain_dagster.guard.rules import Guard, Refusal


@dataclass
class Guarded:
    app: ASGIApp
    guard: Guard
    probes: tuple[str, ...]
    """The paths that anyone may ask."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_open = scope["type"] == "lifespan" or scope["path"] in self.probes
        answer = self.app if is_open else await self.answer(scope, receive)
        await answer(scope, receive, send)

    async def answer(self, scope: Scope, receive: Receive) -> ASGIApp:
        refusal = self.guard.refusal(Headers(scope=scope))
        return refused(scope, refusal) if refusal else self.app


def refused(scope: Scope, refusal: Refusal) -> ASGIApp:
    if scope["type"] == "websocket":
        return WebSocketClose()
    return error_reply(refusal.status, refusal.reason, refusal.headers)


def error_reply(status: int, detail: str, headers: Mapping[str, str] | None = None) -> JSONResponse:
    text = detail.encode(errors="replace").decode()
    return JSONResponse({"error": {"detail": text}}, status, headers)
