"""Asking a running vLLM or SGLang how likely some tokens are to come next."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

import aiohttp

from xtrain_dagster.inference.engine import Choice, Tokens, among
from xtrain_dagster.inference.process import Json, ServerProcess, first_choice, post_json
from xtrain_dagster.inference.vllm_engine import MOST_CHOICES, choices_request, likelihood_request


@dataclass(frozen=True)
class VllmChooser:
    server: ServerProcess
    model: str

    def choose(self, choices: Sequence[Choice]) -> list[list[float]]:
        return _choose(self.server, choices, self._chances)

    async def _chances(self, prompt: Tokens, options: Tokens) -> list[float]:
        found: Json = {}
        for start in range(0, len(options), MOST_CHOICES):
            choice = await self._complete(choices_request(prompt, options[start:][:MOST_CHOICES]))
            found |= choice["logprobs"]["top_logprobs"][0]
        for token in options:
            if (name := f"token_id:{token}") not in found:  # vLLM is too old to score given tokens.
                choice = await self._complete(likelihood_request((*prompt, token)))
                found[name] = choice["prompt_logprobs"][-1][str(token)]["logprob"]
        return [found[f"token_id:{token}"] for token in options]

    async def _complete(self, body: Json) -> Json:
        return await first_choice(f"{self.server.url}/v1/completions", body | {"model": self.model})


@dataclass(frozen=True)
class SglangChooser:
    server: ServerProcess

    def choose(self, choices: Sequence[Choice]) -> list[list[float]]:
        return _choose(self.server, choices, self._chances)

    async def _chances(self, prompt: Tokens, options: Tokens) -> list[float]:
        reply = await post_json(f"{self.server.url}/generate", sglang_request(prompt, options))
        (scored,) = reply["meta_info"]["output_token_ids_logprobs"]
        # Its JSON has null for a number that is not finite.
        found = {token: math.nan if chance is None else chance for chance, token, _ in scored}
        return [found[token] for token in options]


def sglang_request(prompt: Tokens, options: Tokens) -> Json:
    """At temperature 0 the log-probabilities are the model's own, and are not scaled."""
    return {
        "input_ids": prompt,
        "sampling_params": {"max_new_tokens": 1, "temperature": 0},
        "return_logprob": True,
        "token_ids_logprob": options,
    }


def _choose(
    server: ServerProcess,
    choices: Sequence[Choice],
    chances: Callable[[Tokens, Tokens], Awaitable[list[float]]],
) -> list[list[float]]:
    async def ask_all() -> list[list[float]]:
        return await asyncio.gather(*(chances(*choice) for choice in choices))

    try:
        return [*map(among, asyncio.run(ask_all()))]
    except aiohttp.ClientError as error:
        raise server.failure(f"The server failed a request: {error!s:.300}") from None
