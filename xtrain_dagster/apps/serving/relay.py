"""Having the model's server answer. Only its choices and its usage are passed on."""

import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from http import HTTPStatus

import aiohttp

from xtrain_dagster.apps.serving.errors import engine_error, server_failure
from xtrain_dagster.apps.serving.llama_exchange import LlamaExchange, ModelText
from xtrain_dagster.apps.serving.model_server import ModelServer
from xtrain_dagster.apps.serving.parameters import CHAT, COMPLETIONS, FALLBACK, LLAMA, SGLANG, VLLM
from xtrain_dagster.apps.serving.replies import EVENTS
from xtrain_dagster.apps.serving.request import ModelRequest
from xtrain_dagster.inference.openai_replies import usage_of
from xtrain_dagster.inference.process import Json

ONE_ANSWER_A_REQUEST = (LLAMA, FALLBACK)
"""llama-server has `n`, but only up to its number of slots, and counts the first answer alone."""
FAILED = ("error", "abort")
SEEDS = 2**32 - 1
"""llama.cpp's have 32 bits, and the last of them means a random one."""


async def relayed(
    request: ModelRequest, server: ModelServer, *, as_tokens: bool, text: ModelText | None
) -> AsyncIterator[Json]:
    """One part, or a stream's. The last has the usage. The options are for llama-server."""
    choices: list[Json] = []
    usages: list[Json] = []
    copies, context = request.body.get("n", 1), server.release.bundle.serve.max_model_len
    for number, body in enumerate(engine_bodies(request, server.engine, context)):
        usage = llama = None
        if text is not None:
            tokens = request.prompts[number // copies] if as_tokens else None
            llama = LlamaExchange(request, body, tokens, text)
        async with aclosing(_parts(server, llama.body if llama else body)) as parts:
            async for said in parts:
                if any(each.get("finish_reason") in FAILED for each in said.get("choices") or []):
                    raise server_failure("it gave the answer up.")
                part = llama.translated(said) if llama else said
                usage, own = part.get("usage") or usage, part.get("choices") or []
                own = [choice | {"index": number + choice.get("index", 0)} for choice in own]
                if request.is_streamed:
                    for choice in own:  # The `openai` client takes two in a chunk for two answers.
                        yield {"choices": [choice]}
                else:
                    choices += own
                if llama and llama.is_stopped:
                    break
        usages += [usage] if usage else []
    yield {"choices": choices, "usage": _total(usages, copies)}


def engine_bodies(request: ModelRequest, engine: str, context: int) -> list[Json]:
    body = {**request.body}
    if request.is_streamed:
        body["stream_options"] = {"include_usage": True}
    if body["top_k"] < 1:
        body["top_k"] = -1 if engine == SGLANG else 0
    # vLLM lowers a limit to the room that is left. Without one it takes generation_config.json's.
    if engine == VLLM:
        body["max_tokens"] = min(body.get("max_tokens", context), context)
    # SGLang refuses a limit past the room, and only it knows how much room an image leaves.
    if engine == SGLANG and request.is_chat and body.get("max_tokens", 0) >= context:
        del body["max_tokens"]
    refuses_n = engine == VLLM and body["temperature"] == 0 and body.get("n", 1) > 1
    if engine not in ONE_ANSWER_A_REQUEST and not refuses_n:
        return [body]
    copies, bodies = body.pop("n", 1), []
    for own in [body] if request.is_chat else [body | {"prompt": each} for each in body["prompt"]]:
        for copy in range(copies):
            seed = {"seed": (body["seed"] + copy) % SEEDS} if "seed" in body else {}
            bodies.append(own | seed)
    return bodies


async def _parts(server: ModelServer, body: Json) -> AsyncGenerator[Json]:
    folder = str(server.release.weights.folder)
    try:
        async with server.post(CHAT if "messages" in body else COMPLETIONS, body) as reply:
            if not reply.ok:
                text = await reply.text(errors="replace")
                is_json = reply.content_type == "application/json"
                raise engine_error(json.loads(text) if is_json else text, reply.status, folder)
            if reply.content_type != EVENTS:
                yield json.loads(await reply.read())
                return
            async for line in reply.content:
                field, _, value = line.partition(b":")
                if value.strip() == b"[DONE]":
                    return
                if field == b"data":
                    if (part := json.loads(value)).get("error"):
                        raise engine_error(part, _status_of(part["error"]), folder)
                    yield part
    except (aiohttp.ClientError, ValueError) as error:
        raise server_failure(f"{type(error).__name__}.") from None
    raise server_failure("its answer broke off.")


def _status_of(error: object) -> int:
    """An engine may refuse a streamed request only in the stream."""
    is_refusal = isinstance(error, dict) and error.get("code") == HTTPStatus.BAD_REQUEST
    return HTTPStatus.BAD_REQUEST if is_refusal else HTTPStatus.BAD_GATEWAY


def _total(usages: list[Json], copies: int) -> Json | None:
    """A prompt counts once, however many answers it gets."""
    if len(usages) < 2:
        return usages[0] if usages else None
    prompt = sum(each["prompt_tokens"] for each in usages[::copies])
    answer = sum(each["completion_tokens"] for each in usages)
    return usage_of(prompt, answer)
