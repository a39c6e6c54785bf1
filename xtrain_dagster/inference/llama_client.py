"""A llama-server of this process, asked in token ids."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import httpx2

from xtrain_dagster.inference.engine import Choice, NotANumberError, Tokens, among
from xtrain_dagster.inference.llama_command import llama_environment
from xtrain_dagster.inference.process import AUTHORIZATION, Json, ServerProcess

KEPT_SECONDS = 2
"""The server closes an idle connection after 5."""
MOST_OPTIONS = 128
"""In one request. The server finds up to so many best tokens with a partial sort."""
ANCHOR = 0
"""The token that the server is made to write when only probabilities are wanted.

It reports none after a token that ends in mid-character, and no vocabulary begins with one.
"""
BIAS = 256
"""More than any two logits differ by, and little enough to keep their digits in float32."""
FLATTENING = 8
"""A temperature, without which the probabilities of unlikely options would round to 0."""
PROBABILITIES = "completion_probabilities"
UNPARSED = {"chat_parser": json.dumps({"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0})}
"""Build 9222 parses any text as a chat's reply, and fails the request if it is not UTF-8."""


class LlamaProcess(ServerProcess):
    KEYED_ROUTE = "/props"

    def _environment(self, program: Path, key: str) -> dict[str, str]:
        return llama_environment(super()._environment(program, key), key)


class LlamaClient:
    """Threads may share one. The last digits of a reply depend on what else the server works on."""

    def __init__(self, server: ServerProcess) -> None:
        self.server = server
        self._http = httpx2.Client(
            headers=AUTHORIZATION,
            timeout=None,
            limits=httpx2.Limits(keepalive_expiry=KEPT_SECONDS),
            trust_env=False,
            verify=False,  # It speaks plain HTTP, and loading certificates takes time.
        )

    def close(self) -> None:
        self._http.close()

    def complete(self, prompts: Sequence[Tokens], settings: Json) -> list[Json]:
        """The server queues all of one request's prompts at once, in their order."""
        with self._posting({"prompt": prompts, **settings}) as reply:
            replies = json.loads(reply.read())
        return replies if len(prompts) > 1 else [replies]

    def stream(self, prompt: Tokens, settings: Json) -> Iterator[Json]:
        with self._posting({"prompt": prompt, **settings, "stream": True}) as reply:
            for event in httpx2.EventSource(reply):
                if "error" in (said := json.loads(event.data)):
                    raise self.server.failure(f"llama-server failed a request: {event.data:.300}")
                yield said

    def choose(self, choices: Sequence[Choice]) -> list[list[float]]:
        return [among(each) for batch in _batches(choices) for each in self.logits(batch)]

    def logits(self, choices: Sequence[Choice]) -> list[list[float]]:
        """Of each choice's options, but for a constant of the choice's own."""
        biases = {token: BIAS for choice in choices for token in choice.options}
        biases[ANCHOR] = 2 * BIAS
        settings = {
            "n_predict": 1,
            "logit_bias": [*biases.items()],
            "samplers": ["top_k", "temperature"],
            "top_k": len(biases),
            "temperature": FLATTENING,
            "seed": 0,
            "n_probs": len(biases),
            "post_sampling_probs": True,
            "response_fields": [PROBABILITIES],
        }
        replies = self.complete([choice.prompt for choice in choices], settings)
        found = []
        for choice, reply in zip(choices, replies, strict=True):
            chances = {each["id"]: each["prob"] for each in self.first_step(reply)["top_probs"]}
            if not all(chances.get(token) for token in choice.options):
                raise NotANumberError
            found.append([FLATTENING * math.log(chances[t]) - biases[t] for t in choice.options])
        return found

    def first_step(self, reply: Json) -> Json:
        if not reply.get(PROBABILITIES):
            raise self.server.failure("llama-server gave no probabilities")
        return reply[PROBABILITIES][0]

    @contextmanager
    def _posting(self, body: Json) -> Iterator[httpx2.Response]:
        url = f"{self.server.url}/completion"
        try:
            with self._http.stream("POST", url, json=body | UNPARSED) as reply:
                if not reply.is_success:
                    raise httpx2.HTTPError(reply.read().decode(errors="replace"))
                yield reply
        except httpx2.HTTPError as error:
            raise self.server.failure(f"llama-server failed a request: {error!s:.300}") from None


def _batches(choices: Sequence[Choice]) -> Iterator[list[Choice]]:
    """The prompts of one request share its settings, so each is asked about all their options."""
    batch, options = list[Choice](), set[int]()
    for choice in choices:
        if batch and len(options.union(choice.options)) > max(MOST_OPTIONS, len(options)):
            yield batch
            batch, options = [], set()
        batch.append(choice)
        options.update(choice.options)
    if batch:
        yield batch
