"""Runs of words, hashed a batch of texts at a time."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from xtrain_dagster.stages.data.dedupe.minhash import rolling_hashes

Hashes = NDArray[np.uint64]

_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, kana and Chinese characters
_WORD = re.compile(rf"[^\W{_UNSPACED}]+|[{_UNSPACED}]")
_ASCII_WORDS = str.maketrans({chr(c): " " for c in range(128) if not _WORD.match(chr(c))})


def words_of(text: str) -> list[str]:
    return text.translate(_ASCII_WORDS).split() if text.isascii() else _WORD.findall(text)


@dataclass(frozen=True)
class Words:
    hashes: Hashes
    owners: NDArray[np.int64]
    """The number of the text that each word is in."""

    @classmethod
    def of(cls, texts: Sequence[str]) -> "Words":
        split = [words_of(text) for text in texts]
        # Python's hash differs between runs. These are only compared within one and its forks.
        hashes = np.fromiter(map(hash, chain.from_iterable(split)), np.int64).view(np.uint64)
        return cls(hashes, np.repeat(np.arange(len(texts)), [len(each) for each in split]))

    def runs(self, width: int) -> tuple[NDArray[np.intp], Hashes]:
        """Where each run of `width` words within one text starts, and its hash."""
        hashes = rolling_hashes(self.hashes, width)
        starts = np.flatnonzero(self.owners[: len(hashes)] == self.owners[width - 1 :])
        return starts, hashes[starts]

    def once_a_text(self, starts: NDArray[np.intp], hashes: Hashes) -> Hashes:
        """These runs, without the repeats within a text."""
        order = np.lexsort((self.owners[starts], hashes))
        hashes, owners = hashes[order], self.owners[starts][order]
        first = np.ones(len(hashes), bool)
        first[1:] = (hashes[1:] != hashes[:-1]) | (owners[1:] != owners[:-1])
        return hashes[first]

    def common(self, width: int, least: float) -> Hashes:
        """The runs that at least so many of the texts have, sorted."""
        runs, counts = np.unique(self.once_a_text(*self.runs(width)), return_counts=True)
        return runs[counts >= least]

    def covered(self, known: Hashes, width: int) -> NDArray[np.bool_]:
        """For each word, whether it lies in one of the `known` runs."""
        starts, hashes = self.runs(width)
        covered = np.zeros(len(self.hashes), bool)
        covered[starts[locate(hashes, known) >= 0, None] + np.arange(width)] = True
        return covered


def locate(hashes: Hashes, known: Hashes) -> NDArray[np.intp]:
    """Each hash's position among the sorted `known` ones, or -1."""
    found = np.full(len(hashes), -1)
    if len(known):
        order = np.argsort(hashes)  # Sorted queries stay in the processor's cache.
        at = np.minimum(known.searchsorted(hashes[order]), len(known) - 1)
        found[order] = np.where(known[at] == hashes[order], at, -1)
    return found
