"""Which rows begin alike, and micro-batches that keep them together. It needs no torch."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int64]

MAX_SHARING = 4
"""A micro-batch's rows hold at most this many times its limit, to bound attention's memory."""


def micro_batches(rows: Sequence[Ids], limit: int) -> list[list[int]]:
    """The rows' indices in batches of about equal size, with rows that begin alike together."""
    order = in_prefix_order(rows)
    total = distinct_tokens(rows)
    even = total / math.ceil(total / limit)
    batches: list[list[int]] = []
    size = spread = 0
    for index, shared in order:
        length = len(rows[index])
        grown = size + length - shared
        if not batches or size >= even or grown > limit or spread + length > MAX_SHARING * limit:
            batches.append([])
            grown, spread = length, 0
        batches[-1].append(index)
        size, spread = grown, spread + length
    return batches


def in_prefix_order(rows: Sequence[Ids]) -> list[tuple[int, int]]:
    """Each row's index, and how many tokens it shares with the row before it."""
    order, previous = [], rows[0][:0]
    for index in sorted(range(len(rows)), key=lambda index: rows[index].tobytes()):
        common = min(len(previous), len(rows[index]))
        differences = np.flatnonzero(previous[:common] != rows[index][:common])
        order.append((index, int(differences[0]) if len(differences) else common))
        previous = rows[index]
    return order


def distinct_tokens(rows: Sequence[Ids]) -> int:
    """With each shared prefix counted once."""
    return sum(len(rows[index]) - shared for index, shared in in_prefix_order(rows))
