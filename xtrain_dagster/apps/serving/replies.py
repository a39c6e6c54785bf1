"""An answer's parts, which hold only choices and usage, as the reply of a client's route."""

import json
import time
from collections.abc import AsyncIterator, Iterable

from xtrain_dagster.apps.serving.errors import RequestError
from xtrain_dagster.apps.serving.parameters import RESPONSES
from xtrain_dagster.apps.serving.request import ModelRequest
from xtrain_dagster.apps.serving.response_events import ResponseWriter
from xtrain_dagster.inference.openai_replies import LAST_EVENT, as_events
from xtrain_dagster.inference.process import Json

EVENTS = "text/event-stream"


def content_type(request: ModelRequest) -> str:
    return EVENTS if request.is_streamed else "application/json"


def reply_bytes(
    request: ModelRequest, model: str, parts: AsyncIterator[Json]
) -> AsyncIterator[bytes]:
    """There are none before the first part, so an engine's refusal can still be the status."""
    write = _response if request.route == RESPONSES else _completion
    return write(request, model, parts)


def error_event(error: RequestError) -> bytes:
    """The `openai` client raises on it, on every route."""
    return as_events([error.as_json()])


async def _completion(
    request: ModelRequest, model: str, parts: AsyncIterator[Json]
) -> AsyncIterator[bytes]:
    kind = "text_completion"
    if request.is_chat:
        kind = "chat.completion" + (".chunk" if request.is_streamed else "")
    head = {"id": request.id, "object": kind, "created": int(time.time()), "model": model}
    wants_usage = request.given.get("stream_options", {}).get("include_usage")
    async for part in parts:
        if not request.is_streamed:
            yield json.dumps(head | part).encode()
        elif part["choices"] or wants_usage:
            yield as_events([head | part])
    if request.is_streamed:
        yield LAST_EVENT


async def _response(
    request: ModelRequest, model: str, parts: AsyncIterator[Json]
) -> AsyncIterator[bytes]:
    writer = ResponseWriter(request, model)
    events = [*writer.begin()]
    async for part in parts:
        events += writer.take(part)
        if request.is_streamed:
            yield _named(events)
            events = []
    events += writer.end()
    yield _named(events) if request.is_streamed else json.dumps(writer.response).encode()


def _named(events: Iterable[Json]) -> bytes:
    return b"".join(
        b"event: %b\n%b" % (event["type"].encode(), as_events([event])) for event in events
    )
