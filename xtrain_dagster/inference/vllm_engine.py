"""Scoring through `vllm serve`, which runs in its own environment and on all the leased cards."""

import asyncio
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import aiohttp

from xtrain_dagster.inference.engine import (
    Advance,
    Decoding,
    Likelihood,
    NotANumberError,
    Passage,
    Tokens,
)
from xtrain_dagster.inference.process import LOOPBACK, ServerProcess, open_client

MODEL = "scored"
SAMPLING_OPTIONS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
MOST_STOP_STRINGS = 4
REQUESTS_AT_ONCE = 512
RESERVED_TOKENS = 2
"""vLLM counts a passage's last token against the context, and one more that it must generate."""
NAN_IN_REPLY = "not JSON compliant"

Json = dict[str, Any]
Result = TypeVar("Result")


@dataclass(frozen=True)
class VllmSettings:
    folder: Path
    dtype: str
    cards: int
    cards_per_copy: int
    context: int
    trust_remote_code: bool

    def command(self, port: int) -> list[str]:
        command = ["vllm", "serve", str(self.folder), "--served-model-name", MODEL]
        command += ["--host", LOOPBACK, "--port", str(port), "--seed", "0"]
        command += ["--dtype", self.dtype, "--max-model-len", str(self.context)]
        command += ["--tensor-parallel-size", str(self.cards_per_copy)]
        command += ["--data-parallel-size", str(self.cards // self.cards_per_copy)]
        return command + ["--trust-remote-code"] * self.trust_remote_code


@dataclass(frozen=True)
class VllmEngine:
    server: ServerProcess
    stop_tokens: list[int]

    def generate(
        self, prompts: Sequence[Tokens], decoding: Decoding, advance: Advance
    ) -> list[str]:
        def request(n: int) -> Json:
            return generation_request(prompts[n], decoding, self.stop_tokens)

        def answer(_: int, choice: Json) -> str:
            _total(choice["logprobs"]["token_logprobs"])
            return decoding.answer(choice["text"], ended=choice["finish_reason"] == "stop")

        return asyncio.run(self._complete(len(prompts), request, answer, advance))

    def likelihoods(self, passages: Sequence[Passage], advance: Advance) -> list[Likelihood]:
        def request(n: int) -> Json:
            return likelihood_request(passages[n].tokens)

        def likelihood(n: int, choice: Json) -> Likelihood:
            tokens, targets = passages[n]
            scored = [choice["prompt_logprobs"][target][str(tokens[target])] for target in targets]
            total = _total([each["logprob"] for each in scored])
            return Likelihood(total, all(each["rank"] == 1 for each in scored))

        return asyncio.run(self._complete(len(passages), request, likelihood, advance))

    async def _complete(
        self,
        count: int,
        request: Callable[[int], Json],
        read: Callable[[int, Json], Result],
        advance: Advance,
    ) -> list[Result]:
        """Many requests at once, for vLLM to batch as it sees fit."""
        waiting, results = iter(range(count)), dict[int, Result]()

        async def work(client: aiohttp.ClientSession) -> None:
            for n in waiting:
                results[n] = read(n, await self._choice(client, request(n)))
                advance(1)

        async with open_client() as client:
            try:
                async with asyncio.TaskGroup() as workers:
                    for _ in range(min(count, REQUESTS_AT_ONCE)):
                        workers.create_task(work(client))
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
        return [results[n] for n in range(count)]

    async def _choice(self, client: aiohttp.ClientSession, request: Json) -> Json:
        try:
            async with client.post(f"{self.server.url}/v1/completions", json=request) as reply:
                if reply.ok:
                    return (await reply.json())["choices"][0]
                cause = await reply.text()
        except aiohttp.ClientError as error:
            cause = str(error)
        if NAN_IN_REPLY in cause:
            raise NotANumberError
        raise self.server.failure(f"vLLM failed a request: {cause[:300]}")


@contextmanager
def running_vllm(
    program: Path, settings: VllmSettings, stop_tokens: list[int], log: Path
) -> Iterator[VllmEngine]:
    server = ServerProcess(program, settings.command, log)

    async def wait() -> None:
        async with open_client() as client:
            await server.wait_until_up(client, "scoring with vLLM")

    try:
        asyncio.run(wait())
        yield VllmEngine(server, stop_tokens)
    finally:
        server.stop()


def generation_request(prompt: Tokens, decoding: Decoding, stop_tokens: list[int]) -> Json:
    return {
        "model": MODEL,
        "prompt": prompt,
        "max_tokens": decoding.max_new_tokens,
        # Any others only end the answer later: the caller cuts the text at all of them.
        "stop": decoding.until[:MOST_STOP_STRINGS],
        "stop_token_ids": stop_tokens,
        "logprobs": 0,
        "temperature": 1 if decoding.sampling.get("do_sample") else 0,
        **{name: value for name, value in decoding.sampling.items() if name in SAMPLING_OPTIONS},
    }


def likelihood_request(tokens: Tokens) -> Json:
    return {
        "model": MODEL,
        "prompt": tokens,
        "max_tokens": 1,
        "temperature": 0,
        "prompt_logprobs": 1,
    }


def _total(log_probabilities: Sequence[float | None]) -> float:
    total = sum(math.nan if each is None else each for each in log_probabilities)
    if math.isnan(total):
        raise NotANumberError
    return total
