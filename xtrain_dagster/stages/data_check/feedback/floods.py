"""Stretches of feedback in which far more is disputed than in honest feedback.

Each group of rows is scanned in the order in which it came, by a CUSUM test.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from xtrain_dagster.releases.floods import FEWEST_DISPUTED
from xtrain_dagster.stages.data.arrow_files import Positions

EVIDENCE = 12
"""The log of how many times likelier a stretch must be in a flood than in honest feedback."""


@dataclass(frozen=True)
class Group:
    words: str
    """Completes "180 of 200"."""
    rows: Positions
    """Among the new rows, oldest first."""
    is_disputed: NDArray[np.bool_]
    """For each of `rows`."""
    honest: float
    """The most that is disputed of honest feedback."""
    flooded: float
    """The least that is disputed of a flood."""
    counts: NDArray[np.bool_] | bool = True
    """Which of `rows` speak for or against a flood. The others only go with their stretch."""


@dataclass(frozen=True)
class Flood:
    text: str
    rows: Positions
    """Also those that nothing speaks against, for wrong feedback can look right."""
    disputed: Positions


def floods_in(groups: Iterable[Group]) -> list[Flood]:
    """Oldest first. Those that overlap are one, in the words of the one with most disputed."""
    found = [flood for group in groups for flood in _scan(group)]
    merged: list[list[Flood]] = []
    for flood in sorted(found, key=lambda each: each.rows[0]):
        if not merged or flood.rows[0] > max(each.rows[-1] for each in merged[-1]):
            merged.append([])
        merged[-1].append(flood)
    return [
        replace(
            max(same, key=lambda each: len(each.disputed)),
            rows=np.unique(np.concatenate([each.rows for each in same])),
            disputed=np.unique(np.concatenate([each.disputed for each in same])),
        )
        for same in merged
    ]


def _scan(group: Group) -> Iterator[Flood]:
    up = math.log(group.flooded / group.honest)
    down = math.log((1 - group.flooded) / (1 - group.honest))
    is_disputed = group.is_disputed & group.counts
    for stretch in _stretches((np.where(is_disputed, up, down) * group.counts).tolist()):
        rows = group.rows[stretch]
        if len(disputed := rows[is_disputed[stretch]]) >= FEWEST_DISPUTED:
            yield Flood(f"{len(disputed):,} of {len(rows):,} {group.words}", rows, disputed)


def _stretches(steps: list[float]) -> Iterator[slice]:
    """Each ends at its peak, once there is as much evidence that honest feedback has followed."""
    start, end, total, peak = 0, 0, 0.0, 0.0
    for at, step in enumerate([*steps, -math.inf], 1):
        total += step
        if total > peak:
            peak, end = total, at
        elif total <= max(0, peak - EVIDENCE):
            if peak >= EVIDENCE:
                yield slice(start, end)
            start, total, peak = at, 0.0, 0.0
