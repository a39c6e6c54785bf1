"""The public port. Each request is answered by the release that is current then."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic_core import from_json
from starlette.datastructures import Headers

from xtrain_dagster.apps.serving.capture import feedback_body
from xtrain_dagster.apps.serving.capture.feedback import FeedbackRoute
from xtrain_dagster.apps.serving.capture.transcript import Transcript
from xtrain_dagster.apps.serving.capture.writer import CaptureWriter
from xtrain_dagster.apps.serving.errors import RequestError, error_response
from xtrain_dagster.apps.serving.parameters import PARAMETERS
from xtrain_dagster.apps.serving.replies import content_type, error_event, reply_bytes
from xtrain_dagster.apps.serving.request import ModelRequest
from xtrain_dagster.apps.serving.served_model import ServedModel
from xtrain_dagster.guard.rules import Guard
from xtrain_dagster.guard.variables import API_KEY
from xtrain_dagster.inference.process import Json

RELEASE_HEADER = "X-Xtrain-Release"
MAX_REQUEST_BYTES = 64 << 20
# Only these reach the model's server, whose other routes can load models and change its state.
ROUTES = (*PARAMETERS,)

Note = Callable[[Json], None]
"""It is given each part of an answer that goes to the client."""
Answerer = Callable[[web.Request, ModelRequest, ServedModel, Note], Awaitable[web.StreamResponse]]


@dataclass
class Front:
    served: ServedModel
    paid: Answerer | None = None
    """If the port charges, what answers a request once it is paid for."""
    capture: CaptureWriter | None = None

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

        middlewares = [guarded, _errors_as_json]
        app = web.Application(client_max_size=MAX_REQUEST_BYTES, middlewares=middlewares)
        app.add_routes([web.get("/health", self.health), web.get("/v1/models", self.models)])
        app.add_routes([web.get("/v1/models/{name:.+}", self.models)])
        app.add_routes(web.post(route, self.forward) for route in ROUTES)
        if self.capture:
            # Whoever may pay can reach such a port, also through a proxy or on loopback.
            is_anonymous = self.paid is not None and not guard.secret
            take = partial(self.feedback, FeedbackRoute(self.capture))
            app.router.add_post(feedback_body.FEEDBACK, _no_feedback if is_anonymous else take)
        return app

    async def health(self, _: web.Request) -> web.Response:
        if not self.served.server.process.is_running:
            return error_response(503, "The model's server has stopped.")
        facts: Json = {"status": "ok", "release": self.served.release.listing.number}
        if self.capture and self.capture.recipe.is_wanted:
            facts["capture"] = self.capture.tally.as_json()
        return web.json_response(facts)

    async def models(self, request: web.Request) -> web.Response:
        release = self.served.release
        model = {
            "id": release.bundle.served_name,
            "object": "model",
            "created": int(release.listing.created_at.timestamp()),
            "owned_by": release.listing.recipe,
        }
        listed = {"object": "list", "data": [model]}
        return web.json_response(model if request.match_info else listed)

    async def forward(self, request: web.Request) -> web.StreamResponse:
        body = _json_object(await request.read())
        served, answer, began = self.served, self.paid or _answer, time.monotonic()
        served.server.in_flight += 1
        try:
            asked = await asyncio.to_thread(served.read, request.path, body)
            if not (self.capture and self.capture.recipe.is_wanted):
                return await answer(request, asked, served, lambda _: None)
            transcript = Transcript(asked, served, began)
            try:
                return await answer(request, asked, served, transcript.note)
            finally:
                self.capture.add(transcript)
        finally:
            served.server.in_flight -= 1

    async def feedback(self, route: FeedbackRoute, request: web.Request) -> web.Response:
        try:
            content = await request.clone(client_max_size=feedback_body.MOST_BYTES).read()
        except web.HTTPRequestEntityTooLarge:
            return error_response(413, f"Feedback may hold {feedback_body.MOST_BYTES >> 20} MiB.")
        return web.json_response(await route.take(_json_object(content), self.served.release))


async def _no_feedback(_: web.Request) -> web.Response:
    reason = f"Feedback is trained on, so a port that charges takes it only with {API_KEY} set."
    return error_response(403, reason)


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except RequestError as error:
        return error.response()
    except web.HTTPClientError as error:
        return error_response(error.status, f"{request.method} {request.path:.200}: {error.reason}")


def _json_object(content: bytes) -> Json:
    try:  # Unlike json.loads, it refuses half a surrogate pair, which no tokenizer takes.
        body = from_json(content, allow_inf_nan=False)
    except ValueError as error:
        raise RequestError(f"The body must be a JSON object: {error}.") from None
    if not isinstance(body, dict):
        raise RequestError("The body must be a JSON object.")
    return body


async def _answer(
    request: web.Request, asked: ModelRequest, served: ServedModel, note: Note
) -> web.StreamResponse:
    async with aclosing(served.answer(asked)) as parts:
        pieces = reply_bytes(asked, served.release.bundle.served_name, noted(parts, note))
        first, headers = await anext(pieces), headers_of(asked, served)
        if not asked.is_streamed:
            return web.Response(headers=headers, body=first)
        stream = web.StreamResponse(headers=headers)
        with suppress(ConnectionError):  # The client has gone.
            await stream.prepare(request)
            await stream.write(first)
            try:
                async for piece in pieces:
                    await stream.write(piece)
            except RequestError as error:  # A stream that was cut short must not look complete.
                await stream.write(error_event(error))
        return stream


async def noted(parts: AsyncIterator[Json], note: Note) -> AsyncIterator[Json]:
    async for part in parts:
        note(part)
        yield part


def headers_of(asked: ModelRequest, served: ServedModel) -> dict[str, str]:
    return {"Content-Type": content_type(asked), RELEASE_HEADER: str(served.release.listing.number)}
