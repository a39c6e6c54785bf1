"""The things that scoring asks of a model, and one model on several cards."""

import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

Tokens = tuple[int, ...]
Advance = Callable[[int], None]
"""Told how many more requests are done."""

Request = TypeVar("Request")
Response = TypeVar("Response")

UNENDED = "[did not end] "
"""Stands before the answer, since reports show only the beginning of a long one."""


class NotANumberError(Exception):
    """The model's output holds a NaN. Decoding would hide that, as some arbitrary token."""


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int
    until: tuple[str, ...] = ()
    """Generation may end at one of these. The caller cuts the text."""
    sampling: Mapping[str, Any] = field(default_factory=dict)
    """Empty for greedy decoding."""
    must_end: bool = False
    """Whether an answer that the cap cuts off comes back with UNENDED. Not for use with `until`."""
    keeps_special: bool = False
    """Whether the text has its special tokens, but for the one that stopped it."""
    schema: Mapping[str, Any] | None = None
    """A JSON schema that the text is held to from its first token, as `held_schema` gives it."""

    def answer(self, text: str, *, ended: bool) -> str:
        return UNENDED + text if self.must_end and not ended else text


class Passage(NamedTuple):
    tokens: Tokens
    targets: Sequence[int]
    """The positions whose tokens are scored, in rising order and never the first."""


class Likelihood(NamedTuple):
    log_probability: float
    is_greedy: bool


class Choice(NamedTuple):
    prompt: Tokens
    options: Tokens
    """The tokens that may come next."""


class Chooser(Protocol):
    def choose(self, choices: Sequence[Choice]) -> list[list[float]]:
        """For each choice, its options' log-probabilities among themselves."""


class Engine(Chooser, Protocol):
    def generate(
        self, prompts: Sequence[Tokens], decoding: Decoding, advance: Advance
    ) -> list[str]: ...

    def likelihoods(self, passages: Sequence[Passage], advance: Advance) -> list[Likelihood]: ...


def choose_by_likelihood(engine: Engine, choices: Sequence[Choice]) -> list[list[float]]:
    """For an engine that reads a prompt once for all the single tokens that are scored after it."""
    passages = [
        Passage((*prompt, token), (len(prompt),))
        for prompt, options in choices
        for token in options
    ]
    found = iter(engine.likelihoods(passages, lambda _: None))
    return [among([next(found).log_probability for _ in options]) for _, options in choices]


def among(log_probabilities: Sequence[float]) -> list[float]:
    """Scaled so that the probabilities sum to 1."""
    best = max(log_probabilities)
    total = best + math.log(sum(math.exp(each - best) for each in log_probabilities))
    if math.isnan(total):
        raise NotANumberError
    return [each - total for each in log_probabilities]


@dataclass(frozen=True)
class ParallelEngine:
    """Deals the requests out to copies of one model, which work at the same time."""

    copies: Sequence[Engine]

    def generate(
        self, prompts: Sequence[Tokens], decoding: Decoding, advance: Advance
    ) -> list[str]:
        return self._deal(prompts, lambda copy, share: copy.generate(share, decoding, advance))

    def likelihoods(self, passages: Sequence[Passage], advance: Advance) -> list[Likelihood]:
        return self._deal(passages, lambda copy, share: copy.likelihoods(share, advance))

    def choose(self, choices: Sequence[Choice]) -> list[list[float]]:
        return self._deal(choices, lambda copy, share: copy.choose(share))

    def _deal(
        self,
        requests: Sequence[Request],
        work: Callable[[Engine, Sequence[Request]], list[Response]],
    ) -> list[Response]:
        # In runs of neighbours, so that the choices of one question stay on one card.
        count, total = len(self.copies), len(requests)
        shares = [requests[total * n // count : total * (n + 1) // count] for n in range(count)]
        with ThreadPoolExecutor(count) as pool:
            return [each for share in pool.map(work, self.copies, shares) for each in share]
