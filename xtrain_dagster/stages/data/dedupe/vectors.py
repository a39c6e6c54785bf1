"""Near neighbours among embeddings: exact on small sets, by an inverted index on large ones.

Embeddings are whole numbers of length 2048, so that every dot product is exact in float32, in
whatever order and on however many threads it is summed.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

Vectors = NDArray[np.int16]

SCALE = 2048
EXACT_UP_TO = 50_000
PROBES = 12
BLOCK = 2048
CONFIRMATIONS = 4
"""Bounds the work for a row where every row resembles every other."""


def rounded(vectors: NDArray[np.floating]) -> Vectors:
    lengths = np.linalg.norm(vectors.astype(np.float64), axis=1, keepdims=True)
    return np.rint(vectors * (SCALE / np.maximum(lengths, 1e-12))).astype(np.int16)


def cosine(a: Vectors, b: Vectors) -> float:
    x, y = a.astype(np.float64), b.astype(np.float64)
    return float(x @ y) / max(math.sqrt((x @ x) * (y @ y)), 1.0)


def similar_rows(
    vectors: Vectors,
    threshold: float,
    confirm: Callable[[int, int], bool] = lambda *_: True,
    exact_up_to: int = EXACT_UP_TO,
) -> Iterator[tuple[int, int, float]]:
    """Each row that is close to an earlier row that is kept, that row, and their cosine."""
    count = 1 if len(vectors) <= exact_up_to else int(len(vectors) ** 0.5)
    centres = _centres(vectors, count)
    cells: list[list[int]] = [[] for _ in centres]
    floor = (threshold - 0.005) * SCALE**2  # Rounding leaves the lengths slightly off.
    for start in range(0, len(vectors), BLOCK):
        block = vectors[start : start + BLOCK].astype(np.float32)
        probed = np.argsort(-(block @ centres.T), axis=1, kind="stable")[:, :PROBES]
        earlier = _search(block, probed, cells, vectors, floor)
        within, kept = block @ block.T, np.zeros(len(block), bool)
        for index, candidates in enumerate(earlier):
            scores = np.where(kept[:index], within[index, :index], -np.inf)
            candidates += [(-scores[at], start + at) for at in _best(scores, floor)]
            for _, other in sorted(candidates)[:CONFIRMATIONS]:
                similarity = cosine(vectors[start + index], vectors[other])
                if similarity >= threshold and confirm(start + index, other):
                    yield start + index, other, similarity
                    break
            else:
                kept[index] = True
                cells[probed[index, 0]].append(start + index)


def _search(
    block: NDArray[np.float32],
    probed: NDArray[np.intp],
    cells: list[list[int]],
    vectors: Vectors,
    floor: float,
) -> list[list[tuple[float, int]]]:
    found: list[list[tuple[float, int]]] = [[] for _ in block]
    for cell in np.unique(probed).tolist():
        asking = np.flatnonzero((probed == cell).any(axis=1))
        for start in range(0, len(cells[cell]), 4 * BLOCK):
            members = cells[cell][start : start + 4 * BLOCK]
            scores = block[asking] @ vectors[members].astype(np.float32).T
            for row in np.flatnonzero(scores.max(axis=1) >= floor).tolist():
                best = _best(scores[row], floor)
                found[asking[row]] += [(-scores[row, at], members[at]) for at in best]
    return found


def _best(scores: NDArray[np.floating], floor: float) -> list[int]:
    close = np.flatnonzero(scores >= floor)
    return close[np.argsort(-scores[close], kind="stable")[:CONFIRMATIONS]].tolist()


def _centres(vectors: Vectors, count: int) -> NDArray[np.float32]:
    """A few rounds of spherical k-means on an evenly spaced sample."""
    sample = vectors[:: max(1, len(vectors) // (40 * count))].astype(np.float32)
    centres = sample[:: max(1, len(sample) // count)][:count]
    if count == 1:
        return centres
    for _ in range(5):
        sums = np.zeros(centres.shape)
        np.add.at(sums, (sample @ centres.T).argmax(axis=1), sample)
        centres = rounded(sums).astype(np.float32)
    return centres
