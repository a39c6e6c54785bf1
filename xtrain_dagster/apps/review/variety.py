"""Picking texts that stand for many others, and are unlike one another."""

import heapq
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xtrain_dagster.stages.data.wording import shared_length
from xtrain_dagster.stages.data.wrong_labels.vectors import WORD, text_vectors

NEAR_COSINE, NEAR_WORDS = 0.85, 0.75
"""A text repeats another if their vectors are so close, or if they share so much of their words."""
ROWS_AT_ONCE = 256


def own_words(texts: Sequence[str]) -> Callable[[str], str]:
    """Gives a text without the template that all these share, and with one number for all."""
    ends = [text[::-1] for text in texts] or [""]
    first, last = (
        min(each)[: shared_length(min(each), max(each))] for each in (texts or [""], ends)
    )
    opening, closing = first[: first.rfind(" ") + 1], last[: last.rfind(" ") + 1][::-1]

    def own(text: str) -> str:
        text = text.removeprefix(opening).removesuffix(closing)
        has_words = len(re.findall(r"[^\W\d]{2,}", text)) > 1
        return re.sub(r"\d+", "0", text) if has_words else text

    return own


def pick(
    texts: Sequence[str],
    worth: Sequence[float],
    count: int,
    chosen: Sequence[str],
    judged: Sequence[str],
) -> tuple[list[int], int]:
    """The positions of up to `count`, and how many others repeat a text.

    Each brings the most worth closer to a picked text than it was, beginning from `chosen`. Going
    by distance alone would pick oddities, which teach little.
    None repeats one of those, or one of `judged`.
    """
    likeness = _Likeness([*texts, *chosen, *judged], len(texts))
    closest, is_repeat = np.zeros(len(texts)), np.zeros(len(texts), bool)
    is_taken, picked = np.zeros(len(texts), bool), list[int]()
    end = len(texts) + len(chosen)
    for start in range(len(texts), end + len(judged), ROWS_AT_ONCE):
        cosines, repeats = likeness.of(slice(start, start + ROWS_AT_ONCE))
        closest = np.maximum(closest, cosines[: max(end - start, 0)].max(axis=0, initial=0))
        is_repeat |= repeats.any(axis=0)
    alike, weights = likeness.among_the_first(), np.asarray(worth)
    gains = sorted((-float(row @ weights), at) for at, row in enumerate(alike))
    while len(picked) < count and gains:
        _, at = heapq.heappop(gains)
        if is_repeat[at]:
            continue
        # A gain only falls, so one that still leads once it is worked out anew is the best.
        gain = -float(np.maximum(alike[at] - closest, 0) @ weights)
        if gains and gain > gains[0][0]:
            heapq.heappush(gains, (gain, at))
            continue
        picked.append(at)
        is_taken[at] = True
        cosines, repeats = likeness.of(slice(at, at + 1))
        closest, is_repeat = np.maximum(closest, cosines[0]), is_repeat | repeats[0]
    return picked, int((is_repeat & ~is_taken).sum())


class _Likeness:
    """Of any of the texts to the first `count` of them."""

    def __init__(self, texts: Sequence[str], count: int) -> None:
        from sklearn.feature_extraction.text import HashingVectorizer  # It takes a second to load.

        counter = HashingVectorizer(token_pattern=WORD, binary=True, norm=None, dtype=np.float32)
        self.vectors, self.words = text_vectors(texts), counter.transform(texts)
        self.sizes, self.count = self.words.getnnz(axis=1), count
        self.by_feature, self.by_word = (m[:count].T.tocsr() for m in (self.vectors, self.words))

    def among_the_first(self) -> NDArray[np.float32]:
        """The cosines."""
        cosines = np.empty((self.count, self.count), np.float32)
        for start in range(0, self.count, ROWS_AT_ONCE):
            rows = slice(start, min(start + ROWS_AT_ONCE, self.count))
            cosines[rows] = (self.vectors[rows] @ self.by_feature).toarray()
        return cosines

    def of(self, rows: slice) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        """The cosines, and which pairs are repeats."""
        cosines = (self.vectors[rows] @ self.by_feature).toarray()
        shared = (self.words[rows] @ self.by_word).toarray()
        either = self.sizes[rows, None] + self.sizes[: self.count] - shared
        return cosines, (cosines >= NEAR_COSINE) | (shared >= NEAR_WORDS * np.maximum(either, 1))
