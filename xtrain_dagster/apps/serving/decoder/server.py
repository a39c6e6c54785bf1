"""xtrain's own server for one release: `python -m` this with its folder, a device and a port."""

import asyncio
import logging
import os
import secrets
import sys
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from http import HTTPStatus
from pathlib import Path
from threading import Event

from aiohttp import web
from aiohttp.typedefs import Handler

from xtrain_dagster.apps.serving.decoder.answer import AnswerStream
from xtrain_dagster.apps.serving.decoder.choices import ChoiceQueue
from xtrain_dagster.apps.serving.decoder.requests import RequestReader
from xtrain_dagster.base.device import Device
from xtrain_dagster.base.errors import cause_of
from xtrain_dagster.inference.command import KEY_VARIABLE
from xtrain_dagster.inference.decoder_client import CHOOSE
from xtrain_dagster.inference.engine import Choice
from xtrain_dagster.inference.openai_messages import BadRequestError
from xtrain_dagster.inference.openai_replies import LAST_EVENT, WRITERS, Json, as_events
from xtrain_dagster.inference.pieces import Ending, Piece
from xtrain_dagster.inference.process import LOOPBACK
from xtrain_dagster.inference.torch_engine import TorchEngine
from xtrain_dagster.pipeline.release_engine import release_engine
from xtrain_dagster.pipeline.released_model import ReleasedModel
from xtrain_dagster.releases.released import open_release

MAX_REQUEST_BYTES = 256 << 20
"""More than the public port takes, since JSON may grow as it is written again."""


class DecoderServer:
    def __init__(self, model: ReleasedModel, engine: TorchEngine, context: int) -> None:
        self.name = model.release.bundle.served_name
        self._requests = RequestReader(model, engine, context)
        # Choosing swaps the model's attention, so nothing else may run meanwhile.
        self._thread = ThreadPoolExecutor(1)
        self._choices = ChoiceQueue(engine, self._thread)

    def application(self, key: str) -> web.Application:
        expected = os.fsencode(f"Bearer {key}")

        @web.middleware
        async def guarded(request: web.Request, handler: Handler) -> web.StreamResponse:
            given = os.fsencode(request.headers.get("Authorization", ""))
            if request.path != "/health" and not secrets.compare_digest(given, expected):
                raise web.HTTPUnauthorized(text="Send the key as a bearer token.")
            try:
                return await handler(request)
            except web.HTTPException:
                raise
            except Exception as error:
                failure = _failure(error)
                return web.json_response(failure, status=failure["error"]["code"])

        app = web.Application(client_max_size=MAX_REQUEST_BYTES, middlewares=[guarded])
        app.add_routes([web.get("/health", self._health), web.post(CHOOSE, self._choose)])
        app.add_routes(web.post(route, self._complete) for route in WRITERS)
        return app

    async def _health(self, _: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    async def _choose(self, request: web.Request) -> web.Response:
        asked = (await request.json())["choices"]
        choices = [Choice((*prompt,), (*options,)) for prompt, options in asked]
        return web.json_response(await self._choices.choose(choices))

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        body = await request.json()
        writer = WRITERS[request.path](self.name, body)
        stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})

        async def send(chunks: list[Json]) -> None:
            if not stream.prepared:  # Not sooner, so that a refusal still has its status.
                await stream.prepare(request)
                chunks = writer.opening() + chunks
            await stream.write(as_events(chunks))

        try:
            async with aclosing(self._answer(request.path, body)) as answer:
                async for part in answer:
                    if isinstance(part, Ending) and not body.get("stream"):
                        return web.json_response(writer.whole(part))
                    chunks = writer.closing(part) if isinstance(part, Ending) else writer.add(part)
                    if body.get("stream"):
                        await send(chunks)
            await stream.write(LAST_EVENT)
        except ConnectionError:
            pass
        except Exception as error:
            if not stream.prepared:
                raise
            await send([_failure(error)])
        return stream

    async def _answer(self, route: str, body: Json) -> AsyncGenerator[Piece | Ending, None]:
        """Closing it ends the work, begun or not."""
        loop, pieces = asyncio.get_running_loop(), asyncio.Queue[Piece | None]()
        abandoned = Event()

        def give(piece: Piece) -> None:
            loop.call_soon_threadsafe(pieces.put_nowait, piece)

        def work() -> Ending:
            question, writer = self._requests.read(route, body)
            return writer.write(AnswerStream(question, give), abandoned.is_set)

        ending = loop.run_in_executor(self._thread, work)
        ending.add_done_callback(lambda _: pieces.put_nowait(None))
        try:
            while piece := await pieces.get():
                yield piece
            yield ending.result()
        finally:
            abandoned.set()
            ending.cancel()


def _failure(error: Exception) -> Json:
    if isinstance(error, BadRequestError):
        return {"error": {"message": str(error), "code": HTTPStatus.BAD_REQUEST}}
    logging.getLogger(__name__).error("A request failed.", exc_info=error)
    message = f"The model failed: {cause_of(error)}"
    return {"error": {"message": message, "code": HTTPStatus.INTERNAL_SERVER_ERROR}}


def main(folder: str, device: str, port: str) -> None:
    model = ReleasedModel(open_release(Path(folder)))
    one = Device.model_validate_json(device).model_copy(update={"count": 1})
    with release_engine(model, one, print, uses_vllm=False) as (engine, context):
        assert isinstance(engine, TorchEngine)
        server = DecoderServer(
            model, engine, min(context, model.release.bundle.serve.max_model_len)
        )
        web.run_app(
            server.application(os.environ[KEY_VARIABLE]),
            host=LOOPBACK,
            port=int(port),
            access_log=None,
            handler_cancellation=True,
            shutdown_timeout=1,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
