"""L-BFGS from thousands of starts at once.

SciPy's takes one start at a time, which makes a fit nine times slower: see docs/benchmarks.md.
"""

from collections.abc import Callable

import numpy as np

from xtrain_dagster.stages.scaling.bootstrap import Floats

MEMORY = 6
LONGEST_MOVE = 5.0
SUFFICIENT_DECREASE = 1e-4
TINY = 1e-12

Objective = Callable[[Floats], tuple[Floats, Floats]]
"""From a point in each row to each row's value and gradient."""


def descend(objective: Objective, starts: Floats, evaluations: int) -> tuple[Floats, Floats]:
    """Where each start has got to, and its value there. All search their lines in step."""
    points = starts.copy()
    values, gradients = objective(points)
    moves, changes = np.zeros((2, MEMORY, *points.shape))
    inverses = np.zeros((MEMORY, len(points), 1))
    scale, step = 1 / (_length(gradients) + TINY), np.ones((len(points), 1))
    for _ in range(evaluations):
        direction, shares = -gradients, []
        for move, change, inverse in zip(moves, changes, inverses, strict=True):
            shares.append(inverse * _dot(move, direction))
            direction = direction - shares[-1] * change
        direction = direction * scale
        for past in reversed(range(MEMORY)):
            share = shares[past] - inverses[past] * _dot(changes[past], direction)
            direction = direction + share * moves[past]
        step = np.minimum(step, LONGEST_MOVE / (_length(direction) + TINY))
        move = step * direction
        tried, slopes = objective(points + move)
        taken = tried <= values + SUFFICIENT_DECREASE * _dot(gradients, move)[:, 0]
        change = slopes - gradients
        curvature = _dot(move, change)
        curved = taken & (curvature[:, 0] > TINY)
        for past_values, newest in ((moves, move), (changes, change), (inverses, curvature)):
            past_values[1:, curved] = past_values[:-1, curved]
            past_values[0, curved] = newest[curved]
        inverses[0, curved] = 1 / curvature[curved]
        scale[curved] = curvature[curved] / _dot(change, change)[curved]
        # Where the slope has not changed, as on Huber's straight part, a longer step is safe.
        step = np.where(curved[:, None], 1.0, step * np.where(taken, 3.0, 0.3)[:, None])
        points[taken] += move[taken]
        values[taken], gradients[taken] = tried[taken], slopes[taken]
    return points, values


def _dot(left: Floats, right: Floats) -> Floats:
    return np.einsum("ij,ij->i", left, right)[:, None]


def _length(rows: Floats) -> Floats:
    return np.sqrt(_dot(rows, rows))
