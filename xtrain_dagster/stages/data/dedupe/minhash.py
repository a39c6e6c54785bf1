"""Near duplicates among texts: MinHash and LSH find candidates, and true Jaccard decides."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

SHINGLE = 5
PERMUTATIONS = 128
RECALL_AT_THRESHOLD = 0.99
# These two bounds keep the pass linear where every row resembles every other.
BUCKET_MEMORY = 24
CONFIRMATIONS = 4
SAMPLING_ERRORS = 4
BLOCK = 1 << 15
"""Shingles hashed at a time, so that they stay in the processor's cache for all permutations."""

_ODD = np.uint64(0x9E3779B97F4A7C15)


def mixed(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    values = (values ^ values >> np.uint64(31)) * np.uint64(0xBF58476D1CE4E5B9)
    return values ^ values >> np.uint64(29)


_FACTORS = mixed(np.arange(1, PERMUTATIONS + 1, dtype=np.uint64) * _ODD) | np.uint64(1)


def rolling_hashes(values: NDArray[np.uint64], width: int) -> NDArray[np.uint64]:
    """A hash of each run of `width` values."""
    count = max(0, len(values) - width + 1)
    hashes = values[:count] * _ODD
    for offset in range(1, width):
        hashes += values[offset : offset + count]
        hashes *= _ODD
    return hashes


def shingles(text: str) -> NDArray[np.uint64]:
    """The text's distinct shingles, as sorted 64-bit hashes. A shorter text is its own."""
    hashes = np.sort(rolling_hashes(code_points(text.ljust(SHINGLE, "\0")), SHINGLE))
    return hashes[np.concatenate(([True], hashes[1:] != hashes[:-1]))]


def jaccard(ours: NDArray[np.uint64], theirs: NDArray[np.uint64]) -> float:
    both = np.sort(np.concatenate((ours, theirs)))
    shared = int(np.count_nonzero(both[1:] == both[:-1]))
    return shared / (len(both) - shared)


def signatures(texts: Sequence[str]) -> NDArray[np.uint16]:
    """Sixteen bits of each permutation's minimum, which are enough to tell them apart."""
    result = np.empty((len(texts), PERMUTATIONS), np.uint16)
    start = size = 0
    for end, text in enumerate(texts, 1):
        size += len(text)
        if size >= BLOCK or end == len(texts):
            result[start:end] = _minima(texts[start:end]).T
            start, size = end, 0
    return result


def choose_bands(threshold: float) -> tuple[int, int]:
    """The count and width of the widest bands that still find 99% of pairs at the threshold."""
    for width in range(PERMUTATIONS, 1, -1):
        bands = PERMUTATIONS // width
        if 1 - (1 - threshold**width) ** bands >= RECALL_AT_THRESHOLD:
            return bands, width
    return PERMUTATIONS, 1


def near_duplicates(
    signed: NDArray[np.uint16],
    threshold: float,
    text_of: Callable[[int], str],
    confirm: Callable[[int, int], bool] = lambda *_: True,
) -> Iterator[tuple[int, int, float]]:
    """Each row that repeats an earlier row that is kept, that row, and their true similarity."""
    buckets = _buckets(signed, threshold)
    kept: defaultdict[int, deque[int]] = defaultdict(lambda: deque(maxlen=BUCKET_MEMORY))
    shingles_of = lru_cache(maxsize=256)(lambda row: shingles(text_of(row)))
    spread = (threshold * (1 - threshold) / PERMUTATIONS) ** 0.5
    least = (threshold - SAMPLING_ERRORS * spread) * PERMUTATIONS
    for row in np.flatnonzero((buckets >= 0).any(axis=1)).tolist():
        own = [bucket for bucket in buckets[row].tolist() if bucket >= 0]
        others = np.array(sorted({other for b in own if b in kept for other in kept[b]}), np.int64)
        agreeing = (signed[others] == signed[row]).sum(axis=1)
        best = np.argsort(-agreeing, kind="stable")[:CONFIRMATIONS]
        for other in others[best[agreeing[best] >= least]].tolist():
            similarity = jaccard(shingles_of(row), shingles_of(other))
            if similarity >= threshold and confirm(row, other):
                yield row, other, similarity
                break
        else:
            for bucket in own:
                kept[bucket].append(row)


def code_points(text: str) -> NDArray[np.uint64]:
    return np.frombuffer(text.encode("utf-32-le"), np.uint32).astype(np.uint64)


def _minima(texts: Sequence[str]) -> NDArray[np.uint32]:
    padded = [text.ljust(SHINGLE, "\0") for text in texts]
    ends = np.cumsum([len(text) for text in padded])
    hashes = mixed(rolling_hashes(code_points("".join(padded)), SHINGLE)).astype(np.uint32)
    # A shingle that spans two texts is replaced by the last whole one, which changes no minimum.
    for offset in range(1, SHINGLE):
        hashes[ends[:-1] - offset] = hashes[ends[:-1] - SHINGLE]
    hashes |= 1  # Multiples of a power of two would be minima too often, and share their low bits.
    starts = np.concatenate(([0], ends[:-1]))
    minima = np.empty((PERMUTATIONS, len(texts)), np.uint32)
    permuted = np.empty_like(hashes)
    for factor, row in zip(_FACTORS.astype(np.uint32), minima, strict=True):
        np.minimum.reduceat(np.multiply(hashes, factor, out=permuted), starts, out=row)
    return minima >> np.uint32(1)


def _buckets(signed: NDArray[np.uint16], threshold: float) -> NDArray[np.int32]:
    """For each row and band, a number for its bucket, or -1 where it is alone in it."""
    # At 0 even rows that share nothing are duplicates, so one band of no width holds them all.
    bands, width = choose_bands(threshold) if threshold else (1, 0)
    buckets = np.empty((len(signed), bands), np.int32)
    used = 0
    for band in range(bands):
        keys = signed[:, band * width : (band + 1) * width].astype(np.uint64) @ _FACTORS[:width]
        _, inverse, counts = np.unique(keys, return_inverse=True, return_counts=True)
        numbers = np.where(counts > 1, used + np.cumsum(counts > 1), -1)
        buckets[:, band] = numbers[inverse]
        used += int(np.count_nonzero(counts > 1))
    return buckets
