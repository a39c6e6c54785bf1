"""The decoder's server in this process, on a model that was never trained."""

import asyncio
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import openai
import torch
from aiohttp import web

from xtrain_dagster.apps.serving.decoder.server import DecoderServer
from xtrain_dagster.inference import process
from xtrain_dagster.inference.answering import Answering
from xtrain_dagster.inference.calibration import Calibration
from xtrain_dagster.inference.torch_engine import TorchEngine
from xtrain_dagster.models.generation import set_stops
from xtrain_dagster.models.load import load_model
from xtrain_dagster.models.stopping import stop_tokens
from xtrain_dagster.models.weights import Weights
from xtrain_dagster.pipeline.released_model import ReleasedModel


def loaded(folder, variables=None, **answering):
    """The folder's model as a release, and its engine."""
    weights = Weights(name="tiny", identity="", folder=folder)
    bundle = SimpleNamespace(served_name="tiny", chat_template_kwargs=variables or {})
    release = SimpleNamespace(
        weights=weights, bundle=bundle, answering=Answering(**answering), calibration=Calibration()
    )
    released, model = ReleasedModel(release), load_model(weights, torch.float32)
    set_stops(model, stop_tokens(weights, released.tokenizer))
    return released, TorchEngine(model, released.tokenizer)


@contextmanager
def running(folder, context=128):
    released, engine = loaded(folder)
    app = DecoderServer(released, engine, context).application(process._KEY)
    loop, runner = asyncio.new_event_loop(), web.AppRunner(app, handler_cancellation=True)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    try:
        with openai.OpenAI(base_url=f"{url}/v1", api_key=process._KEY, max_retries=0) as client:
            yield SimpleNamespace(url=url, client=client, released=released, engine=engine)
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.run_until_complete(runner.cleanup())
        loop.close()
