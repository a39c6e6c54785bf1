"""Feedback in free text whose answer has nothing to do with its prompt.

An answer fits a prompt by the words that it shares with it, and with the answers to similar
prompts. It is disputed if it fits many other prompts as well as its own. That says nothing of an
answer that is unusually short, nor of a prompt that is unlike all the accepted ones.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from xtrain_dagster.releases.floods import FEWEST_DISPUTED
from xtrain_dagster.stages.data.wording import fingerprint, normalise
from xtrain_dagster.stages.data.wrong_labels.support import Example
from xtrain_dagster.stages.data.wrong_labels.vectors import WORD, text_vectors
from xtrain_dagster.stages.data_check.feedback.floods import Group

if TYPE_CHECKING:
    from scipy.sparse import csr_matrix

FEWEST_ACCEPTED, MOST_ACCEPTED = 45, 900
"""A third of them show what is usual, and the others are the neighbours."""
NEIGHBOURS, OTHER_PROMPTS, BLOCK = 5, 200, 1000
AS_WELL = 0.2
"""The share of other prompts that a disputed answer fits. So 80% of unrelated ones are disputed."""
HARDER, FLOODED = 0.15, 0.35
"""How much more than usual is disputed of true corrections at most, and of a flood at least."""
MORE_COMMON = 5
UNFAMILIAR = 0.05
"""The share of usual prompts that are too far from their neighbours to be judged by them."""
FEWEST_WORDS = 10
"""A true answer of fewer, such as a name or a number, often shares no word with its prompt."""


def text_groups(
    new: Sequence[Example], kinds: Sequence[str], accepted: Sequence[Example]
) -> Iterator[Group]:
    """As `label_groups`. Any answer may be a bad one, so bad ratings are not looked at."""
    known = sorted({*accepted}, key=lambda each: fingerprint(repr(each)))[:MOST_ACCEPTED]
    if len(known) < FEWEST_ACCEPTED:
        return
    usual, neighbours = known[: len(known) // 3], known[len(known) // 3 :]
    asked, first = [*usual, *new], len(usual)
    disputed, nearness = _weigh(asked, neighbours)
    disputed &= nearness >= np.quantile(nearness[:first], UNFAMILIAR)
    sizes = np.array([len(re.findall(WORD, answer)) for _, answer in asked])
    is_long = sizes >= min(FEWEST_WORDS, np.median(sizes[:first]) / 2)
    normal = ((disputed & is_long)[:first].sum() + 1) / (is_long[:first].sum() + 2)
    disputed, is_long = disputed[first:], is_long[first:]
    has_text = np.array([bool(answer) for _, answer in new])
    if normal + FLOODED < 1 - AS_WELL:
        for kind, name in (("corrected", "corrections"), ("approved", "approved answers")):
            rows = np.flatnonzero((np.array(kinds) == kind) & has_text)
            words = f"{name} fit other prompts as well as their own (usually {normal:.0%} do)"
            yield Group(
                words, rows, disputed[rows], normal + HARDER, normal + FLOODED, is_long[rows]
            )
    answers = np.array([normalise(answer) for _, answer in new], object)
    is_correction = (np.array(kinds) == "corrected") & has_text
    had = Counter(normalise(answer) for _, answer in known)
    for answer, count in Counter(answers[is_correction].tolist()).items():
        if count >= max(FEWEST_DISPUTED, MORE_COMMON * len(new) * had[answer] / len(known)):
            rows = np.flatnonzero(is_correction & (answers == answer))
            words = "corrections with one and the same text have nothing to do with their prompts"
            yield Group(words, rows, disputed[rows], 0.3, 0.7)


def _weigh(
    asked: Sequence[Example], known: Sequence[Example]
) -> tuple[NDArray[np.bool_], NDArray[np.float64]]:
    """Whether each answer fits other prompts as well, and how like its neighbours its prompt is."""
    both = [*known, *asked]
    vectors = text_vectors([prompt for prompt, _ in both] + [answer for _, answer in both])
    prompts, answers = vectors[: len(both)], vectors[len(both) :]
    known_prompts, known_answers = prompts[: len(known)], answers[: len(known)].T.tocsr()
    others = known_prompts[:OTHER_PROMPTS]
    near_others, found, nearness = _shares(_neighbours(others, known_prompts)), [], []
    for start in range(len(known), len(both), BLOCK):
        prompt, answer = prompts[start : start + BLOCK], answers[start : start + BLOCK]
        alike = (answer @ known_answers).toarray().astype(np.float64)
        direct = [answer.multiply(prompt).sum(axis=1), (answer @ others.T).toarray()]
        neighbours = _neighbours(prompt, known_prompts)
        nearness.append(neighbours.sum(axis=1))
        near = (alike * _shares(neighbours)).sum(axis=1, keepdims=True)
        fits = _standardised(np.hstack(direct)) + _standardised(
            np.hstack([near, alike @ near_others.T])
        )
        found.append((fits[:, 1:] >= fits[:, :1] - 1e-6).mean(axis=1) > AS_WELL)
    return np.concatenate(found), np.concatenate(nearness)


def _neighbours(prompts: "csr_matrix", known: "csr_matrix") -> NDArray[np.float64]:
    """How like a prompt each of its neighbours is, and 0 for other rows and its own copies."""
    alike = (prompts @ known.T).toarray().astype(np.float64)
    alike[alike > 0.999] = 0
    alike[alike < np.sort(alike, axis=1)[:, [-NEIGHBOURS]]] = 0
    return alike


def _shares(alike: NDArray[np.float64]) -> NDArray[np.float64]:
    return alike / np.maximum(alike.sum(axis=1, keepdims=True), 1e-9)


def _standardised(fits: NDArray[np.floating]) -> NDArray[np.floating]:
    """By their spread over the other prompts, which come after the first column."""
    fits = np.asarray(fits, np.float64)
    return fits / np.maximum(fits[:, 1:].std(axis=1, keepdims=True), 1e-3)
