"""Likelihoods and greedy answers from a prefix tree. Each comes with its request's index."""

from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from xtrain_dagster.inference.engine import Choice, Likelihood, NotANumberError, Passage, among
from xtrain_dagster.inference.tree.answers import Answers
from xtrain_dagster.inference.tree.bands import Band, Step, form_bands
from xtrain_dagster.inference.tree.forward import forward
from xtrain_dagster.inference.tree.prefill import Prefill
from xtrain_dagster.inference.tree.prefixes import grow_tree
from xtrain_dagster.inference.tree.sizes import Sizes

BANDS_AT_ONCE = 4
"""At least, so that new rows can join as others end."""


def likelihoods(
    model: PreTrainedModel, passages: Sequence[Passage], sizes: Sizes
) -> Iterator[dict[int, Likelihood]]:
    """Each passage has a target."""
    # The last token is never an input, so one-token choices of a question share all their nodes.
    inputs = [tokens[: targets[-1]] for tokens, targets in passages]
    order = sorted(range(len(passages)), key=inputs.__getitem__)
    targets = [np.asarray(passages[n].targets) for n in order]
    tree = grow_tree([inputs[n] for n in order], [each[-1] - each[0] + 1 for each in targets])
    nodes = np.concatenate([tail[at - at[0]] for tail, at in zip(tree.tails, targets, strict=True)])
    tokens = np.array([passages[n].tokens[at] for n in order for at in passages[n].targets])
    owners = np.repeat(np.arange(len(order)), [len(each) for each in targets])
    wanted, rows = np.unique(nodes, return_inverse=True)
    totals, is_greedy, done = np.zeros(len(order)), np.ones(len(order), bool), 0

    for part, logits in Prefill(model, tree).passes(wanted, sizes.one_pass, sizes.block):
        if not len(logits):
            continue
        asked = np.flatnonzero((part.start <= rows) & (rows < part.stop))
        row, token = rows[asked] - part.start, tokens[asked]
        found = logits.log_softmax(-1)[torch.from_numpy(row), torch.from_numpy(token)]
        if found.isnan().any():
            raise NotANumberError
        np.add.at(totals, owners[asked], found.cpu().numpy())
        is_greedy[owners[asked][logits.argmax(-1).cpu().numpy()[row] != token]] = False
        whole = int(np.searchsorted(tree.leaves, wanted[part.stop - 1], "right"))
        yield {
            order[n]: Likelihood(float(totals[n]), bool(is_greedy[n])) for n in range(done, whole)
        }
        done = whole


def chances(
    model: PreTrainedModel, choices: Sequence[Choice], sizes: Sizes
) -> Iterator[dict[int, list[float]]]:
    """Of each choice's options. The prompts are sorted."""
    tree = grow_tree([each.prompt for each in choices])
    for part, logits in Prefill(model, tree).passes(tree.leaves, sizes.one_pass, sizes.block):
        rows = enumerate(logits, part.start)
        yield {n: among(own[[*choices[n].options]].tolist()) for n, own in rows}


def greedy_answers(
    model: PreTrainedModel, answers: Answers, sizes: Sizes
) -> Iterator[dict[int, str]]:
    """The prompts of `answers` are sorted. New ones are read in whenever there is room for them."""
    tree, lengths = grow_tree(answers.prompts), [len(prompt) for prompt in answers.prompts]
    steps, most = answers.decoding.max_new_tokens - 1, sizes.cache // BANDS_AT_ONCE
    waiting = deque(form_bands(lengths, tree.shared, steps, most=most, slack=sizes.slack))
    prefill, active, ended = Prefill(model, tree), list[Band](), set[int]()

    def is_full() -> bool:
        rows = sum(len(band.rows) for band in active)
        return rows >= sizes.one_pass or sum(band.size for band in active) > sizes.cache - most

    for part, logits in prefill.passes(tree.leaves, sizes.one_pass, sizes.block):
        rows = range(part.start, part.stop)
        yield (new := answers.extend({row: [] for row in rows}, logits))
        ended |= new.keys()
        while waiting and (here := [row for row in waiting[0].rows if row in rows]):
            band = waiting[0]
            paths = [prefill.path(tree.leaves[row]) for row in here]
            band.fill(here[0] - band.rows[0], paths, prefill.states)
            if here[-1] != band.rows[-1]:
                break
            active = _without([*active, waiting.popleft()], ended)
            while active and (is_full() or not waiting):
                yield (new := _step(model, answers, active, sizes))
                active = _without(active, set(new))


def _step(
    model: PreTrainedModel, answers: Answers, bands: list[Band], sizes: Sizes
) -> dict[int, str]:
    """Every row's latest token goes in, and while rows are few, a guess at what follows it."""
    rows = [row for band in bands for row in band.rows]
    guesses = {row: answers.guess(row) if len(rows) <= sizes.few_rows else [] for row in rows}
    starts = {row: len(answers.prompts[row]) + len(answers.tokens[row]) - 1 for row in rows}
    tokens = [token for row in rows for token in (answers.tokens[row][-1], *guesses[row])]
    positions = [starts[row] + n for row in rows for n in range(1 + len(guesses[row]))]
    steps = [
        Step(band, [starts[row] for row in band.rows], [1 + len(guesses[r]) for r in band.rows])
        for band in bands
    ]
    logits = forward(model, tokens, positions, np.arange(len(tokens)), partial(_attend, steps))
    return answers.extend(guesses, logits)


def _attend(steps: list[Step], layer: int, queries: Tensor, states: Tensor, scale: float) -> Tensor:
    counts = [step.tokens for step in steps]
    parts = zip(steps, queries.split(counts, 2), states.split(counts, 2), strict=True)
    return torch.cat([step.attend(layer, asked, new, scale) for step, asked, new in parts], 2)


def _without(bands: list[Band], ended: set[int]) -> list[Band]:
    for band in bands:
        band.drop(ended)
    return [band for band in bands if band.rows]
