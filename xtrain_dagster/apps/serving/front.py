"""The public port. It passes each request to the model's server that is current then."""

import contextlib
import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import aiohttp
from aiohttp import web
from aiohttp.typedefs import Handler
from starlette.datastructures import Headers

from xtrain_dagster.apps.serving.model_server import ModelServer
from xtrain_dagster.guard.rules import Guard
from xtrain_dagster.inference.process import Json

RELEASE_HEADER = "X-Xtrain-Release"
MAX_REQUEST_BYTES = 64 << 20
# Only these reach the model's server, whose other routes can load models and change its state.
ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses")
EVENTS = "text/event-stream"

Answerer = Callable[[web.Request, Json, ModelServer], Awaitable[web.StreamResponse]]


@dataclass
class Front:
    server: ModelServer
    paid: Answerer | None = None
    """If the port charges, what answers a request once it is paid for."""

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
        if not self.server.process.is_running:
            return error_response(503, "The model's server has stopped.")
        return web.json_response({"status": "ok", "release": self.server.release.listing.number})

    async def models(self, _: web.Request) -> web.Response:
        release = self.server.release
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
        server, answer = self.server, self.paid or _relay
        server.in_flight += 1
        try:
            return await answer(request, body, server)
        except aiohttp.ClientError as error:
            return error_response(502, f"The model's server failed: {error}")
        finally:
            server.in_flight -= 1


async def _relay(request: web.Request, body: Json, server: ModelServer) -> web.StreamResponse:
    async with server.post(request.path, body) as reply:
        name, headers = server.release.bundle.served_name, headers_of(reply, server)
        if reply.content_type != EVENTS:
            content = renamed(await reply.read(), name)
            return web.Response(status=reply.status, headers=headers, body=content)
        stream = web.StreamResponse(status=reply.status, headers=headers)
        await stream.prepare(request)
        try:
            async for line in reply.content:
                await stream.write(renamed_line(line, name))
        except (aiohttp.ClientError, ConnectionError):
            if request.transport:  # A stream that was cut short must not look complete.
                request.transport.abort()
        return stream


def headers_of(reply: aiohttp.ClientResponse, server: ModelServer) -> dict[str, str]:
    return {"Content-Type": reply.content_type, RELEASE_HEADER: str(server.release.listing.number)}


def renamed_line(line: bytes, name: str) -> bytes:
    field, _, value = line.partition(b": ")
    return b"data: %b\n" % renamed(value.strip(), name) if field == b"data" else line


def renamed(content: bytes, name: str) -> bytes:
    """The reply with the public name in place of the server's, which may be a local path."""
    with contextlib.suppress(ValueError):
        reply = json.loads(content)
        if isinstance(reply, dict):
            for part in (reply, reply.get("response")):
                if isinstance(part, dict) and "model" in part:
                    part["model"] = name
        return json.dumps(reply).encode()
    return content


def error_response(status: int, message: str) -> web.Response:
    return web.json_response({"error": {"message": message, "code": status}}, status=status)
