"""Intervals from refits on resampled runs."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.floating]
Interval = tuple[float, float]

COVERAGE = 0.95
FEWEST_DRAWS = 10


def interval(draws: ArrayLike) -> Interval | None:
    """The middle 95% of the refits that gave a figure, or None if too few did."""
    values = np.asarray(draws, float)
    values = values[np.isfinite(values)]
    if len(values) < FEWEST_DRAWS:
        return None
    low, high = np.quantile(values, [(1 - COVERAGE) / 2, (1 + COVERAGE) / 2])
    return float(low), float(high)
