"""Training rows whose prompt is nearly that of a held-out row, whatever their answer."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import compress, islice, pairwise
from typing import NamedTuple

import numpy as np
from datasketch import LeanMinHash, MinHashLSH
from numpy.typing import NDArray

from xtrain_dagster.stages.data.arrow_files import Positions
from xtrain_dagster.stages.data.dedupe.contamination import COMMON_AMONG_ROWS, SMALL_TALK_WORDS
from xtrain_dagster.stages.data.dedupe.minhash import (
    CONFIRMATIONS,
    PERMUTATIONS,
    choose_bands,
    jaccard,
    shingles,
    signatures,
)
from xtrain_dagster.stages.data.dedupe.words import Hashes, Words, words_of
from xtrain_dagster.stages.data.parallel import ordered_map
from xtrain_dagster.stages.data.row import Row, with_reply
from xtrain_dagster.stages.data.row_table import RowTable
from xtrain_dagster.stages.data.wording import normalise, prompt_text, said

SIMILARITY = 0.8
"""One slip in fifty characters leaves that much."""
TEMPLATE_WORDS, TEMPLATE_TEXTS, TEMPLATE_SHARE = 8, 3, 0.02

Exchange = tuple[str, str]
"""A question and its answer, both normalised."""


class Copy(NamedTuple):
    position: int
    number: int
    """Of the held-out exchange."""
    similarity: float
    is_whole: bool
    """The row asks nothing else."""


def near_copies(table: RowTable, train: Positions, held: Sequence[Exchange]) -> Iterator[Copy]:
    """A row may come twice. One turn of a chat counts too, unless many chats have it."""
    if not held:
        return
    numbers = {question: number for number, (question, _) in reversed([*enumerate(held)])}
    exchanges = {exchange: number for number, exchange in enumerate(held)}
    # Runs of words that many held-out prompts share would make every row look alike.
    least = max(TEMPLATE_TEXTS, TEMPLATE_SHARE * len(numbers))
    template, number_of = Words.of([*numbers]).common(TEMPLATE_WORDS, least), [*numbers.values()]
    questions = _without(template, [*numbers])
    signed = signatures(questions)
    index = MinHashLSH(num_perm=PERMUTATIONS, params=choose_bands(SIMILARITY))
    for at, signature in enumerate(signed):
        index.insert(at, _as_minhash(signature))

    def nearest(text: str, signature: NDArray[np.uint16]) -> tuple[int, float] | None:
        if not (candidates := sorted(index.query(_as_minhash(signature)))):
            return None
        agreeing = (signed[candidates] == signature).sum(axis=1)
        for best in np.argsort(-agreeing, kind="stable")[:CONFIRMATIONS].tolist():
            at = candidates[best]
            if (similarity := jaccard(shingles(text), shingles(questions[at]))) >= SIMILARITY:
                return number_of[at], similarity
        return None

    def search(batch: Positions) -> list[Copy]:
        asked, found = [], []
        for position, row in zip(batch.tolist(), table.rows(batch), strict=True):
            asked.append((position, prompt_text(row), True))
            for turn in _chat_turns(row):
                if turn in exchanges:
                    found.append(Copy(position, exchanges[turn], 1.0, False))
                elif len(words_of(turn[0])) >= SMALL_TALK_WORDS:
                    asked.append((position, turn[0], False))
        texts = _without(template, [text for _, text, _ in asked])
        matches = map(nearest, texts, signatures(texts))
        for (position, _, is_whole), match in zip(asked, matches, strict=True):
            if match:
                found.append(Copy(position, *match, is_whole))
        return found

    copies = [each for found in ordered_map(search, table.in_batches(train)) for each in found]
    chats = Counter(each.number for each in copies if not each.is_whole)
    yield from (each for each in copies if each.is_whole or chats[each.number] < COMMON_AMONG_ROWS)


def _chat_turns(row: Row) -> list[Exchange]:
    """Empty for a row with a single exchange."""
    turns = [turn for turn in with_reply(row) if turn["role"] != "system"]
    pairs = [pair for pair in pairwise(turns) if pair[0]["role"] == "user"]
    if len(pairs) < 2:
        return []
    return [(normalise(said(question)), normalise(said(reply))) for question, reply in pairs]


def _as_minhash(signature: NDArray[np.uint16]) -> LeanMinHash:
    return LeanMinHash(seed=0, hashvalues=signature, scheme="legacy")


def _without(template: Hashes, texts: list[str]) -> list[str]:
    if not len(template):
        return texts
    is_own = iter((~Words.of(texts).covered(template, TEMPLATE_WORDS)).tolist())
    stripped = []
    for text in texts:
        words = words_of(text)
        stripped.append(" ".join(compress(words, [*islice(is_own, len(words))])) or text)
    return stripped
