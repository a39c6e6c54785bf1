"""Exact log-probabilities of given tokens from llama-server, which reports none for a prompt.

So it is asked what comes next after each scored position. Its slots keep their prompts, which
makes that one token's work, and all of them move on together.
"""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from xtrain_dagster.inference.engine import (
    Advance,
    Choice,
    Likelihood,
    NotANumberError,
    Passage,
    Tokens,
)
from xtrain_dagster.inference.llama_client import ANCHOR, BIAS, PROBABILITIES, LlamaClient

LISTED = 48
"""The likeliest tokens, which come with their probabilities. Any other costs a second request."""
NEXT_TOKENS = {
    "n_predict": 1,
    "n_probs": LISTED,
    "logit_bias": [[ANCHOR, BIAS]],
    "samplers": ["top_k"],
    "top_k": 1,
    "response_fields": [PROBABILITIES],
}


class Position(NamedTuple):
    prompt: Tokens
    wanted: dict[int, int]
    """The token that each passage has next, by the passage's number."""


def passage_likelihoods(
    client: LlamaClient, slots: int, passages: Sequence[Passage], advance: Advance
) -> list[Likelihood]:
    alike: dict[Tokens, list[int]] = defaultdict(list)
    for n, (tokens, targets) in enumerate(passages):
        if targets:
            alike[tokens[: targets[0]]].append(n)
    waiting = deque(_positions(passages, prompt, alike[prompt]) for prompt in sorted(alike))
    found = [Likelihood(0.0, True)] * len(passages)
    left = [len(each.targets) for each in passages]
    advance(left.count(0))
    walks: list[tuple[Iterator[Position], Position]] = []
    while True:
        # Those that go on come first, so that a new one does not take the slot of one of them.
        walks = [(walk, position) for walk, _ in walks if (position := next(walk, None))]
        while waiting and len(walks) < slots:
            walks.append((waiting[0], next(waiting.popleft())))
        if not walks:
            return found
        for n, step in _score(client, [position for _, position in walks]):
            total, is_greedy = found[n]
            found[n] = Likelihood(total + step.log_probability, is_greedy and step.is_greedy)
            left[n] -= 1
            if not left[n]:
                advance(1)


def _positions(passages: Sequence[Passage], prompt: Tokens, own: list[int]) -> Iterator[Position]:
    """Of the passages whose first scored token follows `prompt`."""
    yield Position(prompt, {n: passages[n].tokens[len(prompt)] for n in own})
    for n in own:
        tokens, targets = passages[n]
        for target in targets[1:]:
            yield Position(tokens[:target], {n: tokens[target]})


def _score(client: LlamaClient, positions: list[Position]) -> Iterator[tuple[int, Likelihood]]:
    replies = client.complete([each.prompt for each in positions], NEXT_TOKENS)
    listed = [
        {each["id"]: each["logprob"] for each in client.first_step(reply)["top_logprobs"]}
        for reply in replies
    ]
    if any(None in chances.values() for chances in listed):
        raise NotANumberError
    best = [next(iter(chances)) for chances in listed]
    unlisted = {
        row: Choice(prompt, (best[row], *missing))
        for row, (prompt, wanted) in enumerate(positions)
        if (missing := sorted({*wanted.values()} - listed[row].keys()))
    }
    if unlisted:  # Log-probabilities differ by as much as logits do.
        for row, logits in zip(unlisted, client.logits([*unlisted.values()]), strict=True):
            shift = listed[row][best[row]] - logits[0]
            others = zip(unlisted[row].options[1:], logits[1:], strict=True)
            listed[row] |= {token: logit + shift for token, logit in others}
    for row, position in enumerate(positions):
        for n, token in position.wanted.items():
            yield n, Likelihood(listed[row][token], token == best[row])
