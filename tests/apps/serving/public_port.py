"""The public port in this process, before stand-ins for the model's server."""

import asyncio
import json
import math
import shutil
import threading
from contextlib import AsyncExitStack, contextmanager
from dataclasses import replace
from types import SimpleNamespace

import openai
from aiohttp import web

from tests.stages.publish.stand_in import StandIn
from tests.tiny import build_tokenizer
from xtrain_dagster.apps.serving.front import Front
from xtrain_dagster.apps.serving.model_server import ModelServer
from xtrain_dagster.apps.serving.served_model import ServedModel
from xtrain_dagster.guard.rules import Guard
from xtrain_dagster.guard.variables import API_KEY
from xtrain_dagster.inference.answering import Answering
from xtrain_dagster.inference.engine import among
from xtrain_dagster.releases.released import open_release

LABELLED = {"labels": ("red", "red apple", "big")}
"""By `Odds`, their probabilities are 0.16, 0.64 and 0.2."""
USAGE = {"prompt_tokens": 11, "completion_tokens": 2, "total_tokens": 13}


class Odds:
    """A model to which `red` and ` apple` are four times as likely as any other token."""

    def __init__(self):
        self.tokenizer, self.prompts = build_tokenizer(), []
        self.likely = self.tokenizer.encode("red apple")

    def choose(self, choices):
        self.prompts += [self.tokenizer.decode(choice.prompt) for choice in choices]
        return [among([math.log(4) * (t in self.likely) for t in c.options]) for c in choices]


class Engine(StandIn):
    """It says `fruit`, with fields of its own. `script` holds other replies, or lists of chunks."""

    def __init__(self):
        super().__init__()
        self.asked, self.script = [], []

    def answer(self, request):
        self.asked.append(body := json.loads(request.body))
        said = {"message": {"content": "fruit"}} if "messages" in body else {"text": "fruit"}
        own = {"model": "/models/mine", "timings": {}, "usage": USAGE}
        usual = 200, {"choices": [said | {"index": 0, "finish_reason": "stop"}], **own}
        status, reply = self.script.pop(0) if self.script else usual
        if isinstance(reply, dict):
            return status, reply, {"Content-Type": "application/json"}
        events = (each if isinstance(each, str) else json.dumps(each) for each in reply)
        text = "".join(f"data: {each}\n\n" for each in events)
        return status, text.encode(), {"Content-Type": "text/event-stream"}


def release_with(first_release, **answering):
    release = open_release(first_release / "home/releases/tiny/live")
    serve = release.bundle.serve.model_copy(update={"max_model_len": 1024})
    changes = {"answering": Answering(**answering), "serve": serve}
    return replace(release, bundle=release.bundle.model_copy(update=changes))


def with_parsers(release, **parsers):
    serve = release.bundle.serve.model_copy(update=parsers)
    return replace(release, bundle=release.bundle.model_copy(update={"serve": serve}))


def with_template(release, folder, template):
    shutil.copytree(release.weights.folder, folder)
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.jinja").write_text(template)
    return replace(release, weights=release.weights.model_copy(update={"folder": folder}))


@contextmanager
def public_port(release, engine, address, chooser=None, terms=None, capture=None, key=None):
    """Gives an `openai` client of it."""
    server = ModelServer(
        release, SimpleNamespace(url=address, is_running=True), "m", engine, chooser
    )
    stack, served = AsyncExitStack(), ServedModel(server, charges=terms is not None)

    async def start():
        paid = None
        if terms:
            from xtrain_dagster.apps.serving.paid import charging

            paid = await stack.enter_async_context(charging(terms, print))
        app = Front(served, paid, capture).application(
            Guard(API_KEY, key, on_loopback=terms is None)
        )
        await (runner := web.AppRunner(app, handler_cancellation=True)).setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        return runner

    def finish(work):
        return asyncio.run_coroutine_threadsafe(work, loop).result()

    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    runner = finish(start())
    url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
    http = openai.DefaultHttpxClient(verify=False, trust_env=False)  # Certificates take time.
    try:
        with openai.OpenAI(
            base_url=url, api_key=key or "-", max_retries=0, http_client=http
        ) as client:
            yield client
    finally:
        for work in (runner.cleanup(), stack.aclose()):
            finish(work)
        loop.call_soon_threadsafe(loop.stop)
