"""From a label's probability to the share of such answers that are right."""

import math

from xtrain_dagster.base.record import Stored

CALIBRATION = "calibration.json"
"""Among a gate's reports, where the answers are labels."""
LEAST_DOUBT = 1e-6
"""Engines compute in float32, so nearer to 0 or 1 a probability is rounding."""


class Calibration(Stored):
    """A line through the log-odds. The default changes nothing."""

    slope: float = 1.0
    intercept: float = 0.0
    rows: int = 0
    """Those that it was fitted on."""

    def confidence(self, probability: float) -> float:
        return (1 + math.tanh((self.slope * log_odds(probability) + self.intercept) / 2)) / 2


def log_odds(probability: float) -> float:
    probability = min(max(probability, LEAST_DOUBT), 1 - LEAST_DOUBT)
    return math.log(probability / (1 - probability))
