"""GGUF weights as an engine, through a llama-server that only it asks.

ggml's last digits depend on what shares a batch and on what is cached. So each call first empties
the slots, and then sends one request at a time. From there on the server does the same work in
the same order, and the same call gives the same bits.
"""

import asyncio
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from xtrain_dagster.base.device import Device
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.inference.engine import (
    Advance,
    Choice,
    Chooser,
    Decoding,
    Likelihood,
    NotANumberError,
    Passage,
    Tokens,
)
from xtrain_dagster.inference.llama_client import ANCHOR, PROBABILITIES, LlamaClient, LlamaProcess
from xtrain_dagster.inference.llama_command import (
    SHARED_CACHE,
    base_command,
    device_flags,
    generation_settings,
    padded,
    room_for,
)
from xtrain_dagster.inference.llama_likelihoods import passage_likelihoods
from xtrain_dagster.inference.process import LOOPBACK, Json
from xtrain_dagster.models.config import read_config
from xtrain_dagster.models.stopping import stop_tokens
from xtrain_dagster.models.weights import Weights
from xtrain_dagster.programs.llama_cpp import require_llama_cpp

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

RESERVED_TOKENS = 1
"""llama-server wants room for one token after any prompt."""
LEAST_CONTEXT = 512
SLOTS = 8
"""Not `serve.slots`, which would then change scores."""
PROMPTS_A_SLOT = 8
"""In one request. With more, the slots idle less at its end and progress is told less often."""
SAMPLING_DEFAULTS = {"temperature": 1, "top_k": 50, "top_p": 1, "min_p": 0}
"""Those of transformers, for what neither the task nor the model sets."""
NO_TEMPLATE = ("--chat-template", "chatml")
"""Prompts come as tokens, so a template that llama.cpp cannot read is no obstacle."""
REPEATABLE = ("--cache-ram", "0", "--swa-full", "--slot-prompt-similarity", "0.00001")
EMPTYING = {"n_predict": 1, "cache_prompt": False, "samplers": ["top_k"], "top_k": 1}


class Sample(NamedTuple):
    number: int
    """How often the prompt has been sampled before."""
    prompt: Tokens


class LlamaEngine:
    """It starts its server when it is asked, with the context that the call needs."""

    def __init__(
        self,
        weights: Weights,
        tokenizer: "PreTrainedTokenizerBase",
        device: Device,
        log: Path,
    ) -> None:
        assert weights.gguf is not None, "only for GGUF weights"
        self.program = require_llama_cpp(f"Running {weights.name}, a GGUF file,").server
        self.weights, self.tokenizer, self.device, self.log = weights, tokenizer, device, log
        self.stop_tokens = {*stop_tokens(weights, tokenizer)}
        self.generation = generation_settings(weights.gguf.parent)
        self.room = room_for(weights.gguf.parent, device, weights.name)
        self.least_context = _least_context(weights)
        self.slots = self.context = 0
        self._client: LlamaClient | None = None

    def generate(
        self, prompts: Sequence[Tokens], decoding: Decoding, advance: Advance
    ) -> list[str]:
        if not prompts:
            return []
        longest = max(map(len, prompts)) + decoding.max_new_tokens
        settings = generation_request(decoding, self.generation, longest)
        client, texts = self._emptied(longest), dict[Sample, str]()
        samples = _samples(prompts, are_random=bool(decoding.sampling.get("do_sample")))
        askers = Counter(samples)
        for seed, batch in enumerate(_batches(samples, self.slots * PROMPTS_A_SLOT)):
            replies = client.complete([each.prompt for each in batch], settings | {"seed": seed})
            texts |= zip(batch, (self._text(reply, decoding) for reply in replies), strict=True)
            advance(sum(askers[each] for each in batch))
        return [texts[each] for each in samples]

    def stream(self, prompt: Tokens, decoding: Decoding) -> Iterator[str]:
        """One answer, piece by piece."""
        longest = len(prompt) + decoding.max_new_tokens
        settings = generation_request(decoding, self.generation, longest)
        if decoding.keeps_special:
            added = self.tokenizer.get_added_vocab().items()
            settings["preserved_tokens"] = [t for t, n in added if n not in self.stop_tokens]
        for event in self._emptied(longest, slots=1).stream(prompt, settings):
            _require_numbers(event)
            yield event.get("content", "")

    def likelihoods(self, passages: Sequence[Passage], advance: Advance) -> list[Likelihood]:
        if not passages:
            return []
        client = self._emptied(max(len(each.tokens) for each in passages))
        return passage_likelihoods(client, self.slots, passages, advance)

    def choose(self, choices: Sequence[Choice]) -> list[list[float]]:
        if not choices:
            return []
        client = self._emptied(max(len(each.prompt) for each in choices))
        asked = sorted({*choices})
        found = dict(zip(asked, client.choose(asked), strict=True))
        return [found[each] for each in choices]

    def slotted(self, longest: int) -> tuple[Chooser, int]:
        """A chooser that keeps its last prompts from call to call, and how many it keeps.

        From here on, the same calls in the same order give the same bits.
        """
        client = self._emptied(longest)
        return client, self.slots

    def close(self) -> None:
        if self._client:
            self._client.close()
            self._client.server.stop()
            self._client = None

    def _text(self, reply: Json, decoding: Decoding) -> str:
        _require_numbers(reply)
        tokens = reply["tokens"]
        end = next((n for n, token in enumerate(tokens) if token in self.stop_tokens), None)
        # llama.cpp also stops at tokens that it knows by their names, and so it does when serving.
        if end is None and reply["stop_type"] == "eos":
            end = len(tokens) - 1
        text = self.tokenizer.decode(tokens[:end], skip_special_tokens=not decoding.keeps_special)
        return decoding.answer(str(text), ended=end is not None)

    def _emptied(self, longest: int, slots: int = SLOTS) -> LlamaClient:
        """Its slots hold nothing of earlier calls. How many there are depends only on this one."""
        context = max(self.least_context, padded(longest + RESERVED_TOKENS))
        slots = self.room.slots(context, slots)
        if self._client is None or slots != self.slots or context > self.context:
            self.close()
            self._client = LlamaClient(self._start(slots, context))
            self.slots, self.context = slots, context
        self._client.complete([(ANCHOR,)] * slots, EMPTYING | {"response_fields": ["index"]})
        return self._client

    def _start(self, slots: int, context: int) -> LlamaProcess:
        def command(port: int) -> list[str]:
            base = base_command(str(self.weights.gguf), LOOPBACK, port, slots, context)
            return [
                *base,
                SHARED_CACHE,
                *REPEATABLE,
                *NO_TEMPLATE,
                *device_flags(self.device, self.device.count),
            ]

        server = LlamaProcess(self.program, command, self.log)
        # In a thread, since a notebook's own thread already runs an event loop.
        with ThreadPoolExecutor(1) as pool:
            try:
                pool.submit(asyncio.run, server.wait_until_up(self.weights.name)).result()
            except BaseException:
                server.stop()
                raise
        return server


@contextmanager
def running_llama(
    weights: Weights,
    tokenizer: "PreTrainedTokenizerBase",
    device: Device,
    log: Path,
) -> Iterator[LlamaEngine]:
    with closing(LlamaEngine(weights, tokenizer, device, log)) as engine:
        yield engine


def generation_request(decoding: Decoding, generation: Mapping[str, Any], longest: int) -> Json:
    """`generation` is the model's own generation config."""
    known = {*SAMPLING_DEFAULTS, "do_sample", "repetition_penalty"}
    for name, value in decoding.sampling.items():
        if name not in known and (name, value) != ("num_beams", 1):
            raise UsageError(f"llama.cpp cannot generate with {name}. Remove it from the task.")
    own = {name: value for name, value in generation.items() if value is not None}
    wanted = SAMPLING_DEFAULTS | own | {**decoding.sampling}
    request = {
        "n_predict": decoding.max_new_tokens,
        "stop": decoding.until,
        "repeat_penalty": wanted.get("repetition_penalty", 1),
        "repeat_last_n": longest,
        "samplers": ["penalties", "top_k"],
        "top_k": 1,
        "n_probs": 1,  # A NaN shows only there.
        "return_tokens": True,
        "response_fields": ["tokens", "stop_type", PROBABILITIES],
    }
    if decoding.sampling.get("do_sample"):
        request["samplers"] = ["penalties", "temperature", "top_k", "top_p", "min_p"]
        request |= {name: wanted[name] for name in SAMPLING_DEFAULTS}
    if decoding.schema is not None:
        request["json_schema"] = decoding.schema
    return request


def _require_numbers(reply: Json) -> None:
    if any(step["logprob"] is None for step in reply.get(PROBABILITIES, ())):
        raise NotANumberError


def _samples(prompts: Sequence[Tokens], *, are_random: bool) -> list[Sample]:
    seen, samples = Counter[Tokens](), []
    for prompt in prompts:
        samples.append(Sample(seen[prompt] if are_random else 0, prompt))
        seen[prompt] += 1
    return samples


def _batches(samples: list[Sample], size: int) -> Iterator[list[Sample]]:
    """Sorted, so that a slot's next prompt begins like its last.

    A request has one seed, so it holds only one sample of a prompt.
    """
    for _, group in groupby(sorted({*samples}), key=lambda each: each.number):
        alike = list(group)
        yield from (alike[n : n + size] for n in range(0, len(alike), size))


def _least_context(weights: Weights) -> int:
    """With LongRoPE the size of the context picks the factors, and a served one is long."""
    config = read_config(weights)
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if "long_factor" not in rope:
        return LEAST_CONTEXT
    return padded((config | rope)["original_max_position_embeddings"] + 1)
