"""A llama-server on a GGUF file, started as a release's is, for a check to ask."""

import asyncio
import re
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import httpx2
from pydantic import JsonValue

from xtrain_dagster.base.device import Device
from xtrain_dagster.base.errors import StageError
from xtrain_dagster.inference.command import Bundle
from xtrain_dagster.inference.llama_client import LlamaProcess
from xtrain_dagster.inference.llama_command import device_flags, serving_command
from xtrain_dagster.inference.process import AUTHORIZATION, LOOPBACK
from xtrain_dagster.models.weights import GGUF
from xtrain_dagster.programs.llama_cpp import require_llama_cpp
from xtrain_dagster.recipe.release import Serve

Post = Callable[[str, dict[str, Any]], Any]
"""Gives the answer of one of llama-server's routes, or raises StageError."""

LEAST_CONTEXT = 512
"""Prompts are only rendered and split, and one token is generated."""
FIRST_ERROR = re.compile(r"^[\d.]+ E (.*(?:\n(?![\d.]+ [A-Z] ).*)*)|(GGML_ASSERT.*)", re.M)
"""With the lines that continue it. The later ones only say that the server gave up."""
ERROR_CHARACTERS = 600


class NoStartError(StageError):
    """In the words of the server's log."""


@contextmanager
def serving(folder: Path, variables: dict[str, JsonValue], device: Device) -> Iterator[Post]:
    """`variables` are the chat template's."""
    bundle = Bundle(
        serve=Serve(backend="llama.cpp", max_model_len=LEAST_CONTEXT, slots=1),
        served_name="export",
        quantized=True,
        trust_remote_code=False,
        chat_template_kwargs=variables,
    )

    def command(port: int) -> list[str]:
        words = serving_command(bundle, folder, str(folder / GGUF), LOOPBACK, port)
        return [*words, *device_flags(device, device.count), "--no-warmup"]

    def post(route: str, body: dict[str, Any]) -> Any:
        try:
            reply = http.post(server.url + route, json=body)
        except httpx2.HTTPError as error:
            raise StageError(f"llama-server failed on {route}: {_cause(log, error)}") from None
        if not reply.is_success:
            raise StageError(f"llama-server's {route} says {reply.text:.{ERROR_CHARACTERS}}")
        return reply.json()

    with ExitStack() as stack:
        log = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "llama-server.log"
        server = LlamaProcess(require_llama_cpp("A GGUF export").server, command, log)
        stack.callback(server.stop)
        # In a thread, since a notebook's own thread already runs an event loop.
        with ThreadPoolExecutor(1) as pool:
            try:
                pool.submit(asyncio.run, server.wait_until_up("the GGUF file")).result()
            except StageError as error:
                raise NoStartError(_cause(log, error)) from None
        http = stack.enter_context(
            httpx2.Client(headers=AUTHORIZATION, timeout=None, trust_env=False)
        )
        yield post


def _cause(log: Path, error: Exception) -> str:
    found = FIRST_ERROR.search(log.read_text("utf-8", "replace"))
    cause = (found[1] or found[2]) if found else str(error).partition("\n")[0]
    return " ".join(cause.split())[:ERROR_CHARACTERS]
