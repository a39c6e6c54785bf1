"""How well the examples with similar prompts bear out a label.

It is ridge regression on TF-IDF vectors, whose leave-one-out predictions have a closed form. So
every prompt is judged by all the others, with no folds to draw, and never by its own copies.
"""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from xtrain_dagster.stages.data.arrow_files import Positions
from xtrain_dagster.stages.data.wording import fingerprint
from xtrain_dagster.stages.data.wrong_labels.vectors import text_vectors

if TYPE_CHECKING:
    from scipy.sparse import csr_matrix

FEWEST_PROMPTS, MOST_LABELS = 5, 5000
"""A label with fewer prompts, or that is rarer than this many others, cannot be judged."""
MOST_FITTED, LABELS_A_FIT = 4000, 200
RIDGE = 1.0
WRONG_SHARE = 0.05
"""How many of the labels are taken to be wrong before any is looked at."""
SHARPNESS = np.array([0, 1, 2, 3, 4, 6, 8, 10, 12, 14, 17, 20, 24], np.float32)
"""The inverse temperatures to choose from. Where prompts say nothing of labels, 0 fits best."""
DENSE_COLUMNS = 1024

Example = tuple[str, str]
"""A prompt and its label."""
Values = NDArray[np.float64]


@dataclass(frozen=True)
class Support:
    """For each prompt and label that was asked about."""

    odds: Values
    """How many times likelier the label is for this prompt than for just any."""
    likeliest: list[str]
    lead: Values
    """The odds of the likeliest label, over those of this one."""
    is_judged: NDArray[np.bool_]
    """Otherwise its odds are those of a label that no similar prompt has."""


def support_for(asked: Sequence[Example], examples: Sequence[Example]) -> Support:
    """The order of neither makes a difference."""
    prompts, place = _distinct({prompt for prompt, _ in (*asked, *examples)})
    pairs = {(place[prompt], label) for prompt, label in examples}
    sizes = Counter(label for _, label in pairs)
    common = sorted((-size, label) for label, size in sizes.items() if size >= FEWEST_PROMPTS)
    labels = sorted((label for _, label in common[:MOST_LABELS]), key=fingerprint)
    if len(labels) < 2 or not asked:
        even = np.ones(len(asked))
        return Support(even, [""] * len(asked), even, np.zeros(len(asked), bool))
    column = {label: n for n, label in enumerate(labels)}
    known = np.array(sorted((at, column[label]) for at, label in pairs if label in column))
    wanted = [(place[prompt], column.get(label, -1)) for prompt, label in asked]
    odds, best, lead = _odds(text_vectors(prompts), known, np.array(wanted, np.int64))
    is_judged = np.array([label in column for _, label in asked])
    return Support(odds, [labels[n] for n in best.tolist()], lead, is_judged)


def _distinct(prompts: set[str]) -> tuple[list[str], dict[str, int]]:
    """In the order of their hashes, and each one's place. Punctuation makes no other prompt."""
    hashes = {text: fingerprint(re.sub(r"[\W_]+", "", text) or text) for text in sorted(prompts)}
    texts = {value: text for text, value in hashes.items()}
    order = {value: n for n, value in enumerate(sorted(texts))}
    return [texts[value] for value in order], {text: order[value] for text, value in hashes.items()}


def _odds(
    vectors: "csr_matrix", known: Positions, wanted: Positions
) -> tuple[Values, Positions, Values]:
    """For each wanted pair of a prompt and a label: its odds, the best label, and the lead."""
    pairs = np.concatenate([known, wanted])
    shares, size = np.bincount(known[:, 1]) / len(known), vectors.shape[0]
    totals, own = np.zeros((len(SHARPNESS), size)), np.zeros(len(pairs))
    best, highest = np.zeros(size, np.int64), np.full(size, -np.inf)
    for labels in np.array_split(np.arange(len(shares)), math.ceil(len(shares) / LABELS_A_FIT)):
        first = np.array([0, labels[0]])
        scores = _scores(vectors, known[np.isin(known[:, 1], labels)] - first).clip(-2, 2)
        for total, sharpness in zip(totals, SHARPNESS, strict=True):
            total += (np.exp(sharpness * scores) * shares[labels]).sum(axis=1)
        is_here = np.isin(pairs[:, 1], labels)
        own[is_here] = scores[*(pairs[is_here] - first).T]
        best = np.where(scores.max(axis=1) > highest, labels[scores.argmax(axis=1)], best)
        highest = np.maximum(highest, scores.max(axis=1))
    odds = np.exp(np.outer(SHARPNESS, own)) / totals[:, pairs[:, 0]]
    fit = np.log(WRONG_SHARE + (1 - WRONG_SHARE) * odds[:, : len(known)]).sum(axis=1).argmax()
    lead = np.exp(SHARPNESS[fit] * (highest[wanted[:, 0]] - own[len(known) :]))
    return odds[fit, len(known) :], best[wanted[:, 0]], lead


def _scores(vectors: "csr_matrix", known: Positions) -> NDArray[np.float32]:
    """Each prompt's for each label, as if that prompt had not been among the examples."""
    from scipy.linalg import inv

    by_label = known[np.argsort(known[:, 1], kind="stable")]
    ranks = np.arange(len(known)) - np.searchsorted(by_label[:, 1], by_label[:, 1])
    chosen = by_label[np.argsort(ranks, kind="stable")[:MOST_FITTED]]
    fitted, rows = np.unique(chosen[:, 0], return_inverse=True)
    targets = np.zeros((len(fitted), by_label[-1, 1] + 1))
    targets[rows, chosen[:, 1]] = 1
    targets /= targets.sum(axis=1, keepdims=True)
    targets -= targets.mean(axis=0)
    used = np.unique(vectors[fitted].indices)
    vectors = vectors[:, used]
    # In 64 bits, so that the order in which threads add up changes no digit that is kept.
    inverse = inv(_kernel(vectors[fitted].astype(np.float64)), overwrite_a=True)
    weights = inverse @ targets
    scores = vectors @ (vectors[fitted].T @ weights.astype(np.float32))
    scores[fitted] = targets - weights / inverse.diagonal()[:, None]
    return scores


def _kernel(vectors: "csr_matrix") -> Values:
    """Features that many texts have are multiplied as dense blocks, which is many times faster."""
    size, columns = vectors.shape[0], vectors.tocsc()
    is_common = np.diff(columns.indptr) > size / 20
    rare, common = columns[:, ~is_common].tocsr(), columns[:, is_common]
    kernel = (rare @ rare.T).toarray()
    for start in range(0, common.shape[1], DENSE_COLUMNS):
        block = common[:, start : start + DENSE_COLUMNS].toarray()
        kernel += block @ block.T
    kernel[np.diag_indices(size)] += RIDGE
    return kernel
