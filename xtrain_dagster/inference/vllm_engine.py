"""Scoring through `vllm serve`, which runs in its own environment and on all the leased cards."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import aiohttp

from xtrain_dagster.inference.command import GUIDANCE
from xtrain_dagster.inference.engine import (
    Advance,
    Choice,
    Decoding,
    Likelihood,
    NotANumberError,
    Passage,
    Tokens,
    choose_by_likelihood,
)
from xtrain_dagster.inference.process import LOOPBACK, Json, ServerProcess, first_choice

MODEL = "scored"
SAMPLING_OPTIONS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
MOST_STOP_STRINGS = 4
MOST_CHOICES = 256
"""vLLM's limit on `logprob_token_ids`."""
REQUESTS_AT_ONCE = 512
RESERVED_TOKENS = 2
"""vLLM counts a passage's last token against the context, and one more that it must generate."""
NAN_IN_REPLY = "not JSON compliant"

Question = TypeVar("Question")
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
        command += ["--language-model-only"]  # Or a multimodal model would need its processor.
        command += GUIDANCE
        if self.trust_remote_code:
            command.append("--trust-remote-code")
        return command


@dataclass(frozen=True)
class VllmEngine:
    server: ServerProcess
    stop_tokens: list[int]

    def generate(
        self, prompts: Sequence[Tokens], decoding: Decoding, advance: Advance
    ) -> list[str]:
        async def answer(prompt: Tokens) -> str:
            choice = await self._complete(generation_request(prompt, decoding, self.stop_tokens))
            _total(choice["logprobs"]["token_logprobs"])
            advance(1)
            return decoding.answer(choice["text"], ended=choice["finish_reason"] == "stop")

        return asyncio.run(_ask_all(prompts, answer))

    def likelihoods(self, passages: Sequence[Passage], advance: Advance) -> list[Likelihood]:
        results: dict[int, Likelihood] = {}

        async def ask(question: list[int]) -> None:
            own = [passages[n] for n in question]
            found = await self._choices(own) if len(own[0].targets) == 1 else None
            if found is None:
                found = [await self._likelihood(passage) for passage in own]
            results.update(zip(question, found, strict=True))
            advance(len(question))

        asyncio.run(_ask_all(_questions(passages), ask))
        return [results[n] for n in range(len(passages))]

    def choose(self, choices: Sequence[Choice]) -> list[list[float]]:
        return choose_by_likelihood(self, choices)

    async def _choices(self, passages: list[Passage]) -> list[Likelihood] | None:
        """Of single tokens after one prompt. None from a vLLM too old to score given tokens."""
        tokens, (target,) = passages[0]
        wanted = [passage.tokens[target] for passage in passages]
        reply = (await self._complete(choices_request(tokens[:target], wanted)))["logprobs"]
        chances, names = reply["top_logprobs"][0], [f"token_id:{token}" for token in wanted]
        if not chances.keys() >= {*names}:
            return None
        best = _total(reply["token_logprobs"])
        return [Likelihood(_total([chances[name]]), chances[name] >= best) for name in names]

    async def _likelihood(self, passage: Passage) -> Likelihood:
        tokens, targets = passage
        choice = await self._complete(likelihood_request(tokens))
        scored = [choice["prompt_logprobs"][target][str(tokens[target])] for target in targets]
        total = _total([each["logprob"] for each in scored])
        return Likelihood(total, all(each["rank"] == 1 for each in scored))

    async def _complete(self, request: Json) -> Json:
        try:
            return await first_choice(f"{self.server.url}/v1/completions", request)
        except aiohttp.ClientError as error:
            if NAN_IN_REPLY in str(error):
                raise NotANumberError from None
            raise self.server.failure(f"vLLM failed a request: {error!s:.300}") from None


def _questions(passages: Sequence[Passage]) -> list[list[int]]:
    """Those that score one token after the same prompt go together, and any other alone."""
    choices: dict[Tokens, list[int]] = defaultdict(list)
    questions = []
    for n, (tokens, targets) in enumerate(passages):
        if len(targets) == 1:
            choices[tokens[: targets[0]]].append(n)
        else:
            questions.append([n])
    for each in choices.values():
        questions += [each[n : n + MOST_CHOICES] for n in range(0, len(each), MOST_CHOICES)]
    return questions


async def _ask_all(
    questions: Sequence[Question], ask: Callable[[Question], Awaitable[Result]]
) -> list[Result]:
    """Many at once, for vLLM to batch as it sees fit. After a failure, asyncio.run cancels all."""
    waiting, results = enumerate(questions), dict[int, Result]()

    async def work() -> None:
        for n, question in waiting:
            results[n] = await ask(question)

    await asyncio.gather(*(work() for _ in range(REQUESTS_AT_ONCE)))
    return [results[n] for n in range(len(questions))]


@contextmanager
def running_vllm(
    program: Path, settings: VllmSettings, stop_tokens: list[int], log: Path
) -> Iterator[VllmEngine]:
    server = ServerProcess(program, settings.command, log)
    try:
        asyncio.run(server.wait_until_up("scoring with vLLM"))
        yield VllmEngine(server, stop_tokens)
    finally:
        server.stop()


def generation_request(prompt: Tokens, decoding: Decoding, stop_tokens: list[int]) -> Json:
    held = {} if decoding.schema is None else {"structured_outputs": {"json": decoding.schema}}
    return {
        **held,
        "model": MODEL,
        "prompt": prompt,
        "max_tokens": decoding.max_new_tokens,
        # Any others only end the answer later: the caller cuts the text at all of them.
        "stop": decoding.until[:MOST_STOP_STRINGS],
        "stop_token_ids": stop_tokens,
        "skip_special_tokens": not decoding.keeps_special,
        "spaces_between_special_tokens": False,
        "logprobs": 0,
        "temperature": 1 if decoding.sampling.get("do_sample") else 0,
        **{name: value for name, value in decoding.sampling.items() if name in SAMPLING_OPTIONS},
    }


def choices_request(prompt: Tokens, choices: Sequence[int]) -> Json:
    """Unlike a request with `prompt_logprobs`, it reads from vLLM's cache of prefixes."""
    return {
        "model": MODEL,
        "prompt": prompt,
        "max_tokens": 1,
        "temperature": 0,
        # The model's own penalty would make another token than the likeliest the chosen one.
        "repetition_penalty": 1,
        "logprobs": 0,
        "logprob_token_ids": sorted({*choices}),
        "return_tokens_as_token_ids": True,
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
