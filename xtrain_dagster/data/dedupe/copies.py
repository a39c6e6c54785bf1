"""Training rows whose prompt is nearly that of a held-out row, whatever their answer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress, islice

import numpy as np
from datasketch import MinHashLSH
from numpy.typing import NDArray

from xtrain_dagster.data.arrow_files import Positions
from xtrain_dagster.data.dedupe.minhash import (
    CONFIRMATIONS,
    PERMUTATIONS,
    choose_bands,
    jaccard,
    shingles,
    signatures,
)
from xtrain_dagster.data.dedupe.runs import Hashes, Words, words_of
from xtrain_dagster.data.ledger import Ledger
from xtrain_dagster.data.parallel import ordered_map
from xtrain_dagster.data.wording import prompt_text

SIMILARITY = 0.8
"""One slip in fifty characters leaves that much."""
TEMPLATE_WORDS, TEMPLATE_TEXTS, TEMPLATE_SHARE = 8, 3, 0.02


@dataclass(frozen=True)
class _Signature:
    """All that datasketch's index asks of a MinHash."""

    hashvalues: NDArray[np.uint16]

    def __len__(self) -> int:
        return PERMUTATIONS


def near_copies(
    ledger: Ledger, train: Positions, questions: Sequence[str]
) -> Iterator[tuple[int, int, float]]:
    """Each such row's position, the number of the question it copies, and their similarity."""
    if not questions:
        return
    numbers = {question: number for number, question in reversed([*enumerate(questions)])}
    template = _template([*numbers])
    held = _without(template, [*numbers])
    signed, index = (
        signatures(held),
        MinHashLSH(num_perm=PERMUTATIONS, params=choose_bands(SIMILARITY)),
    )
    for at, signature in enumerate(signed):
        index.insert(at, _Signature(signature))
    number_of = [*numbers.values()]

    def search(batch: Positions) -> list[tuple[int, int, float]]:
        texts, found = _without(template, [*map(prompt_text, ledger.rows(batch))]), []
        for position, text, signature in zip(batch.tolist(), texts, signatures(texts), strict=True):
            if not (candidates := sorted(index.query(_Signature(signature)))):
                continue
            agreeing = (signed[candidates] == signature).sum(axis=1)
            for best in np.argsort(-agreeing, kind="stable")[:CONFIRMATIONS].tolist():
                at = candidates[best]
                if (similarity := jaccard(shingles(text), shingles(held[at]))) >= SIMILARITY:
                    found.append((position, number_of[at], similarity))
                    break
        return found

    for found in ordered_map(search, ledger.in_batches(train)):
        yield from found


def _template(texts: Sequence[str]) -> Hashes:
    """Runs of words that many held-out prompts share. They would make every row look alike."""
    words = Words.of(texts)
    runs, counts = np.unique(words.once_a_text(*words.runs(TEMPLATE_WORDS)), return_counts=True)
    return runs[counts >= max(TEMPLATE_TEXTS, TEMPLATE_SHARE * len(texts))]


def _without(template: Hashes, texts: list[str]) -> list[str]:
    if not len(template):
        return texts
    is_own = iter((~Words.of(texts).covered(template, TEMPLATE_WORDS)).tolist())
    stripped = []
    for text in texts:
        words = words_of(text)
        stripped.append(" ".join(compress(words, [*islice(is_own, len(words))])) or text)
    return stripped
