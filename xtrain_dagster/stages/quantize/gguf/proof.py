"""Refusing a GGUF file that is not the model it was made from."""

import asyncio
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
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
from xtrain_dagster.models.config import saved_config
from xtrain_dagster.models.stopping import stop_tokens
from xtrain_dagster.models.tokenizer import load_tokenizer
from xtrain_dagster.models.weights import GGUF, Weights
from xtrain_dagster.programs.llama_cpp import require_llama_cpp
from xtrain_dagster.recipe.release import Serve
from xtrain_dagster.recipe.schema import Model
from xtrain_dagster.stages.data.row import Row
from xtrain_dagster.stages.quantize.gguf import stored_faults
from xtrain_dagster.stages.quantize.gguf.file import GgufFile
from xtrain_dagster.stages.quantize.gguf.metadata import template_defaults, wanted_metadata
from xtrain_dagster.stages.quantize.gguf.served_faults import Post, Served

LEAST_CONTEXT = 512
"""Prompts are only rendered and split, and one token is generated."""
ERROR_CHARACTERS = 600
UNTIDY = (
    "llama-server splits {} of {} sampled prompts into other tokens than training did, because of "
    "white space at an end of a message, or an accent apart from its letter. Have clients trim "
    "their text and send it as NFC."
)


def prove_export(
    weights: Weights, model: Model, rows: Sequence[Row], device: Device, *, chat: bool = True
) -> list[str]:
    """Against the config and tokenizer beside it, and on some training `rows`. Gives notices."""
    assert weights.folder is not None, "an export is a folder"
    tokenizer, file = load_tokenizer(weights, model), GgufFile(weights.folder / GGUF)
    stops = stop_tokens(weights, tokenizer)
    _refuse(
        stored_faults.vocabulary_faults(file, tokenizer),
        stored_faults.prompt_faults(file, wanted_metadata(tokenizer, stops, chat=chat)),
        stored_faults.position_faults(file, saved_config(weights.folder)),
        stored_faults.number_faults(file),
    )
    variables = template_defaults(tokenizer) | model.chat_template_kwargs
    with _serving(weights.folder, variables, device) as post:
        served = Served(post, tokenizer, model.chat_template_kwargs, chat)
        _refuse(served.stop_faults(stops, rows), served.prompt_faults(rows))
        untidy = served.untidy_prompts(rows)
    return [UNTIDY.format(untidy, len(rows))] if untidy else []


def _refuse(*kinds: Iterable[str]) -> None:
    if faults := [fault for kind in kinds for fault in kind]:
        raise StageError(
            f"quantize: the GGUF export is refused, because {'; '.join(faults)}. "
            "Try a newer llama.cpp. To release the trained weights as they are, set "
            "quantize.enabled: false and remove any serve.backend."
        )


def _first_error(log: Path) -> str:
    """With the lines that continue it. The later ones only say that the server gave up."""
    found = re.search(
        r"^[\d.]+ E (.*(?:\n(?![\d.]+ [A-Z] ).*)*)", log.read_text("utf-8", "replace"), re.M
    )
    return " ".join(found[1].split())[:ERROR_CHARACTERS] if found else ""


@contextmanager
def _serving(folder: Path, variables: dict[str, JsonValue], device: Device) -> Iterator[Post]:
    """By the command that will serve the release."""
    bundle = Bundle(
        serve=Serve(backend="llama.cpp", max_model_len=LEAST_CONTEXT, slots=1),
        served_name="export",
        quantized=True,
        trust_remote_code=False,
        chat_template_kwargs=variables,
    )

    def command(port: int) -> list[str]:
        serving = serving_command(bundle, folder, str(folder / GGUF), LOOPBACK, port)
        return [*serving, *device_flags(device, device.count), "--no-warmup"]

    def post(route: str, body: dict[str, Any]) -> Any:
        try:
            reply = http.post(server.url + route, json=body)
        except httpx2.HTTPError as error:
            raise server.failure(f"llama-server failed a request: {error}") from None
        if not reply.is_success:
            raise StageError(f"{route} says {reply.text:.300}")
        return reply.json()

    with ExitStack() as stack:
        log = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "llama-server.log"
        server = LlamaProcess(require_llama_cpp("A GGUF export").server, command, log)
        stack.callback(server.stop)
        # In a thread, since a notebook's own thread already runs an event loop.
        with ThreadPoolExecutor(1) as pool:
            try:
                pool.submit(asyncio.run, server.wait_until_up("the GGUF export")).result()
            except StageError as error:
                _refuse([f"llama-server does not start on it: {_first_error(log) or error}"])
        http = stack.enter_context(
            httpx2.Client(headers=AUTHORIZATION, timeout=None, trust_env=False)
        )
        yield post
