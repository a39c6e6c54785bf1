"""Texts as TF-IDF vectors, which need no model and no download."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from xtrain_dagster.stages.data.wording import normalise, shared_length

if TYPE_CHECKING:
    from scipy.sparse import csr_matrix

MOST_CHARACTERS, MOST_IN_ALL = 1000, 15_000_000
FEATURES = 2**19
UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
"""Thai, Lao, Japanese and Chinese, where each character counts as a word."""
WORD = rf"[{UNSPACED}]|[^\W{UNSPACED}]+"


def text_vectors(texts: Sequence[str]) -> "csr_matrix":
    """A row of length 1 for each text, by its words, pairs of words and runs of characters.

    Only vectors from one call can be compared. A blank text's is all zeros.
    """
    from scipy.sparse import csr_matrix, hstack  # These take a second to load.
    from sklearn.feature_extraction.text import HashingVectorizer, TfidfTransformer
    from sklearn.preprocessing import normalize

    if not len(texts):
        return csr_matrix((0, 2 * FEATURES), dtype=np.float32)
    cut, halves = _shortened([*map(normalise, texts)]), []
    for features in (
        {"token_pattern": WORD, "ngram_range": (1, 2)},
        {"analyzer": "char_wb", "ngram_range": (2, 4)},
    ):
        counter = HashingVectorizer(
            n_features=FEATURES, alternate_sign=False, norm=None, dtype=np.float32, **features
        )
        halves.append(TfidfTransformer(sublinear_tf=True).fit_transform(counter.transform(cut)))
    return normalize(hstack(halves, format="csr"), copy=False)


def ends_of(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most * 2 // 3]} {text[-most // 3 :]}"


def _shortened(texts: list[str]) -> list[str]:
    """A long text is its beginning and its end, after the template that all the texts share."""
    most = min(MOST_CHARACTERS, MOST_IN_ALL // len(texts))
    if max(map(len, texts)) <= most:
        return texts
    spare = min(map(len, texts)) - 1
    start = max(0, min(shared_length(min(texts), max(texts)), spare))
    backwards = [text[start:][::-1] for text in texts]
    end = max(0, min(shared_length(min(backwards), max(backwards)), spare - start))
    return [ends_of(text[start : len(text) - end], most) for text in texts]
