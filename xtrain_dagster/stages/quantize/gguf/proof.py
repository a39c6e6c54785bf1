"""Refusing a GGUF file that is not the model it was made from."""

import asyncio
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import httpx2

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
from xtrain_dagster.stages.quantize.gguf.metadata import wanted_metadata
from xtrain_dagster.stages.quantize.gguf.served_faults import Post, Served

LEAST_CONTEXT = 512
"""Prompts are only rendered and split, and one token is generated."""
DECOMPOSED_NOTICE = (
    "This llama.cpp does not join a letter and a separate accent as the model's tokenizer does. "
    "Send it text in Unicode's usual form, NFC, or use a newer llama.cpp."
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
        stored_faults.prompt_faults(file, tokenizer, wanted_metadata(tokenizer, stops, chat=chat)),
        stored_faults.position_faults(file, saved_config(weights.folder)),
        stored_faults.number_faults(file),
    )
    with _serving(weights.folder, model, device) as post:
        served = Served(post, tokenizer, model.chat_template_kwargs, chat)
        _refuse(served.stop_faults(stops, rows), served.prompt_faults(rows))
        return [] if served.composes_alike() else [DECOMPOSED_NOTICE]


def _refuse(*kinds: Iterable[str]) -> None:
    if faults := [fault for kind in kinds for fault in kind]:
        raise StageError(
            f"quantize: the GGUF export is not the model that was trained: {'; '.join(faults)}. "
            "Try a newer llama.cpp. To release the trained weights as they are, set "
            "quantize.enabled: false and remove any serve.backend."
        )


@contextmanager
def _serving(folder: Path, model: Model, device: Device) -> Iterator[Post]:
    """By the command that will serve the release."""
    bundle = Bundle(
        serve=Serve(backend="llama.cpp", max_model_len=LEAST_CONTEXT, slots=1),
        served_name="export",
        quantized=True,
        trust_remote_code=model.trust_remote_code,
        chat_template_kwargs=model.chat_template_kwargs,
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
            pool.submit(asyncio.run, server.wait_until_up("the GGUF export")).result()
        http = stack.enter_context(
            httpx2.Client(headers=AUTHORIZATION, timeout=None, trust_env=False)
        )
        yield post
