"""Decoding that can end only in one of the labels, on any engine.

At each token only those that continue some label are allowed, and their probabilities are scaled
to sum to 1. So the labels' probabilities do too, and the model is asked only where labels part.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol, runtime_checkable

from xtrain_dagster.inference.engine import Advance, Choice, Chooser, Tokens

Pick = Callable[[Mapping[int, float]], int]
"""From each allowed token's log-probability to the one that is taken."""


@runtime_checkable
class SlottedChooser(Protocol):
    """An engine that keeps only a few prompts, and would read any other again at each token."""

    def slotted(self, longest: int) -> tuple[Chooser, int]:
        """A chooser that keeps its last prompts from call to call, and how many it keeps."""


class LabelToken(NamedTuple):
    token: int
    options: Mapping[int, float]
    """The log-probability of each token that was allowed in its place, itself among them."""


class ChosenLabel(NamedTuple):
    label: str
    tokens: tuple[LabelToken, ...]
    """Through the stop token."""

    @property
    def probability(self) -> float:
        return math.exp(sum(each.options[each.token] for each in self.tokens))


@dataclass
class LabelTree:
    following: dict[int, "LabelTree"] = field(default_factory=dict)
    label: str | None = None

    @classmethod
    def of(cls, labels: Mapping[str, Tokens]) -> "LabelTree":
        """Each label's tokens end with a stop token, so none is the beginning of another's."""
        root = cls()
        for label, tokens in labels.items():
            node = root
            for token in tokens:
                node = node.following.setdefault(token, cls())
            node.label = label
        return root

    @cached_property
    def depth(self) -> int:
        """The tokens of the longest label, with its stop token."""
        return max(len(tokens) for _, tokens in self.paths())

    def paths(self) -> Iterator[tuple[str, Tokens]]:
        """Each label, with its tokens."""
        waiting: list[tuple[LabelTree, Tokens]] = [(self, ())]
        while waiting:
            node, tokens = waiting.pop()
            if node.label is not None:
                yield node.label, tokens
            waiting += [(each, (*tokens, token)) for token, each in node.following.items()]


def likeliest(options: Mapping[int, float]) -> int:
    return max(options, key=options.__getitem__)


def choose_labels(
    engine: Chooser,
    prompts: Sequence[Tokens],
    tree: LabelTree,
    advance: Advance,
    pick: Pick = likeliest,
) -> list[ChosenLabel]:
    if not (prompts and isinstance(engine, SlottedChooser)):
        return _choose_together(engine, prompts, tree, advance, pick)
    chooser, slots = engine.slotted(max(map(len, prompts)) + tree.depth)
    # Each slot goes through its own run of the sorted prompts, and keeps what they begin with.
    order = sorted(range(len(prompts)), key=prompts.__getitem__)
    chosen: dict[int, ChosenLabel] = {}
    turns = math.ceil(len(order) / slots)
    for turn in range(turns):
        rows = order[turn::turns]
        found = _choose_together(chooser, [prompts[row] for row in rows], tree, advance, pick)
        chosen.update(zip(rows, found, strict=True))
    return [chosen[row] for row in range(len(prompts))]


def _choose_together(
    engine: Chooser, prompts: Sequence[Tokens], tree: LabelTree, advance: Advance, pick: Pick
) -> list[ChosenLabel]:
    nodes, taken = [tree] * len(prompts), [list[LabelToken]() for _ in prompts]

    def take(row: int, token: int, options: Mapping[int, float]) -> None:
        taken[row].append(LabelToken(token, options))
        nodes[row] = nodes[row].following[token]

    rows = list(range(len(prompts)))
    while rows:
        for row in rows:
            while len(nodes[row].following) == 1:
                (token,) = nodes[row].following
                take(row, token, {token: 0.0})
        undecided = [row for row in rows if nodes[row].following]
        advance(len(rows) - len(undecided))
        rows = undecided
        asked = [
            Choice((*prompts[row], *(each.token for each in taken[row])), (*nodes[row].following,))
            for row in rows
        ]
        for row, choice, chances in zip(
            rows, asked, engine.choose(asked) if rows else (), strict=True
        ):
            options = dict(zip(choice.options, chances, strict=True))
            take(row, pick(options), options)
    return [ChosenLabel(str(node.label), (*own,)) for node, own in zip(nodes, taken, strict=True)]
