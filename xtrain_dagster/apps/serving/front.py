"""The public port. It passes each request to whichever engine is current when it arrives."""

import contextlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import aiohttp
from aiohttp import web
from aiohttp.typedefs import Handler
from starlette.datastructures import Headers

from xtrain_dagster.apps.serving.model_server import ModelServer
from xtrain_dagster.guard.rules import Guard

RELEASE_HEADER = "X-Xtrain-Release"
MAX_REQUEST_BYTES = 64 << 20
# Only these reach the engine, whose other routes can load models and change its state.
ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses")
EVENTS = "text/event-stream"

Ask = Callable[[dict[str, Any]], contextlib.AbstractAsyncContextManager[aiohttp.ClientResponse]]


class Seller(Protocol):
    """Answers a request once it is paid for."""

    async def sell(
        self, request: web.Request, body: dict[str, Any], engine: ModelServer, ask: Ask
    ) -> web.StreamResponse: ...


@dataclass
class Front:
    client: aiohttp.ClientSession
    engine: ModelServer
    paid: Seller | None = None

    def application(self, guard: Guard) -> web.Application:
        # On a paid route the payment stands in for the key, and nothing is generated without it.
        unguarded = ("/health", *ROUTES) if self.paid else ("/health",)

        @web.middleware
        async def guarded(request: web.Request, handler: Handler) -> web.StreamResponse:
            headers = Headers(raw=[(name.lower(), value) for name, value in request.raw_headers])
            if request.path in unguarded or not (refusal := guard.refusal(headers)):
                return await handler(request)
            response = error_response(refusal.status, refusal.reason)
            response.headers.update(refusal.headers)
            return response

        app = web.Application(client_max_size=MAX_REQUEST_BYTES, middlewares=[guarded])
        app.add_routes([web.get("/health", self.health), web.get("/v1/models", self.models)])
        app.add_routes(web.post(route, self.forward) for route in ROUTES)
        return app

    async def health(self, _: web.Request) -> web.Response:
        if not self.engine.process.is_running:
            return error_response(503, "The model's server has stopped.")
        return web.json_response({"status": "ok", "release": self.engine.release.listing.number})

    async def models(self, _: web.Request) -> web.Response:
        release = self.engine.release
        model = {
            "id": release.bundle.served_name,
            "object": "model",
            "created": int(release.listing.created_at.timestamp()),
            "owned_by": release.listing.recipe,
        }
        return web.json_response({"object": "list", "data": [model]})

    async def forward(self, request: web.Request) -> web.StreamResponse:
        try:
            body = {**json.loads(await request.read())}
        except (ValueError, TypeError):
            return error_response(400, "The body must be a JSON object.")
        engine = self.engine

        def ask(question: dict[str, Any]) -> Any:
            # One model is served here, so any name means it. A rename then breaks no client.
            named = question | {"model": engine.model}
            return self.client.post(engine.process.url + request.path, json=named)

        engine.in_flight += 1
        try:
            if self.paid:
                return await self.paid.sell(request, body, engine, ask)
            async with ask(body) as reply:
                return await _relay(request, reply, engine)
        except aiohttp.ClientError as error:
            return error_response(502, f"The model's server failed: {error}")
        finally:
            engine.in_flight -= 1


async def _relay(
    request: web.Request, reply: aiohttp.ClientResponse, engine: ModelServer
) -> web.StreamResponse:
    name, headers = engine.release.bundle.served_name, headers_of(reply, engine)
    if reply.content_type != EVENTS:
        body = renamed(await reply.read(), name)
        return web.Response(status=reply.status, headers=headers, body=body)
    stream = web.StreamResponse(status=reply.status, headers=headers)
    await stream.prepare(request)
    try:
        async for line in reply.content:
            await stream.write(renamed_line(line, name))
    except (aiohttp.ClientError, ConnectionError):
        if request.transport:  # A stream that was cut short must not look complete.
            request.transport.abort()
    return stream


def headers_of(reply: aiohttp.ClientResponse, engine: ModelServer) -> dict[str, str]:
    return {"Content-Type": reply.content_type, RELEASE_HEADER: str(engine.release.listing.number)}


def renamed_line(line: bytes, name: str) -> bytes:
    field, _, value = line.partition(b": ")
    return b"data: %b\n" % renamed(value.strip(), name) if field == b"data" else line


def renamed(content: bytes, name: str) -> bytes:
    """The reply with the public name in place of the engine's, which may be a local path."""
    with contextlib.suppress(ValueError):
        reply = json.loads(content)
        for part in (reply, reply.get("response")) if isinstance(reply, dict) else ():
            if isinstance(part, dict) and "model" in part:
                part["model"] = name
        return json.dumps(reply).encode()
    return content


def error_response(status: int, message: str) -> web.Response:
    return web.json_response({"error": {"message": message, "code": status}}, status=status)
