"""Paired statistics: how two models differ on the same items, and how sure that is."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, special

from xtrain_dagster.stages.data.eval_sets.items import Task
from xtrain_dagster.stages.evaluate.scores import TaskScores, in_unit

CONFIDENCE = 0.95
POWER = 0.8
_Z = float(special.ndtri((1 + CONFIDENCE) / 2))

Vector = NDArray[np.float64]
Interval = tuple[float, float]


@dataclass(frozen=True)
class Difference:
    """Candidate minus reference, turned so that more is better: in points, or in percent."""

    delta: float
    interval: Interval | None
    """None when there is a single item."""
    p_drop: float
    p_gain: float
    detectable: float | None
    """The smallest drop that these items show as clear four times in five. None if no drop is."""
    lost: int
    """Items that got worse."""
    gained: int


def compare(task: Task, candidate: TaskScores, reference: TaskScores, alpha: float) -> Difference:
    gains = np.subtract(candidate.values, reference.values) * (1 if task.higher_is_better else -1)
    lost, gained = int((gains < 0).sum()), int((gains > 0).sum())
    if task.unit == "points" and _is_binary(candidate) and _is_binary(reference):
        return right_or_wrong(lost, gained, len(gains), alpha)
    # Against the reference's total, a loss is comparable even between tokenizers.
    weights = np.array(reference.values if task.unit == "loss" else reference.weights)
    mean, error = _ratio(gains, weights)

    def shown(value: float) -> float:
        if task.unit == "perplexity":
            return -100 * math.expm1(min(-value, 700))
        return 100 * value if task.unit == "loss" else value

    if error is None:
        return Difference(shown(mean), None, 1.0, 1.0, None, lost, gained)
    freedom = len(gains) - 1
    margin = error * float(special.stdtrit(freedom, (1 + CONFIDENCE) / 2))
    t = mean / error if error else math.copysign(math.inf, mean) if mean else 0.0
    # The t-test is too sure of a few changed items: by chance, they all fall this often.
    floor = 0.5 ** (lost + gained)
    visible = error * float(special.stdtrit(freedom, 1 - alpha) + special.stdtrit(freedom, POWER))
    return Difference(
        delta=shown(mean),
        interval=(shown(mean - margin), shown(mean + margin)),
        p_drop=max(floor, float(special.stdtr(freedom, t))),
        p_gain=max(floor, float(special.stdtr(freedom, -t))),
        detectable=-shown(-visible) if 0.5 ** len(gains) < alpha else None,
        lost=lost,
        gained=gained,
    )


def right_or_wrong(lost: int, gained: int, items: int, alpha: float) -> Difference:
    """McNemar's mid-p test, with Tango's score interval."""
    return Difference(
        delta=100 * (gained - lost) / items,
        interval=(-_upper_bound(gained, lost, items), _upper_bound(lost, gained, items)),
        p_drop=_mid_p(gained, lost + gained),
        p_gain=_mid_p(lost, lost + gained),
        detectable=_detectable(min(lost, gained), items, alpha),
        lost=lost,
        gained=gained,
    )


def score_interval(task: Task, scores: TaskScores) -> Interval | None:
    """Wilson's interval for right and wrong answers, and Student's for the rest."""
    count = len(scores.values)
    mean, error = _ratio(np.array(scores.values), np.array(scores.weights))
    if task.unit == "points" and _is_binary(scores):
        share, extra = min(mean / 100, 1), _Z**2 / count
        margin = math.sqrt(extra * share * (1 - share) + extra**2 / 4)
        low, high = (100 * (share + extra / 2 + m) / (1 + extra) for m in (-margin, margin))
        return max(low, 0), min(high, 100)
    if error is None:
        return None
    margin = error * float(special.stdtrit(count - 1, (1 + CONFIDENCE) / 2))
    return in_unit(task, mean - margin), in_unit(task, mean + margin)


def _is_binary(scores: TaskScores) -> bool:
    weight = scores.weights[0]
    return set(scores.weights) == {weight} and set(scores.values) <= {0, 100 * weight}


def _ratio(values: Vector, weights: Vector) -> tuple[float, float | None]:
    """The ratio of the sums, and its standard error."""
    count, total = len(values), max(float(weights.sum()), 1e-12)
    ratio = float(values.sum()) / total
    if count < 2:
        return ratio, None
    return ratio, math.sqrt(count / (count - 1) * ((values - ratio * weights) ** 2).sum()) / total


def _mid_p(few: int, changed: int) -> float:
    below = special.bdtr(few - 1, changed, 0.5) if few else 0.0
    return float(below + special.bdtr(few, changed, 0.5)) / 2


def _upper_bound(lost: int, gained: int, items: int) -> float:
    if gained == items:
        return 100.0

    def excess(delta: float) -> float:
        # The share of lost items that is likeliest if the true difference is `delta`.
        b = (2 * items - gained + lost) * delta - gained - lost
        root = math.sqrt(max(0.0, b * b + 8 * items * lost * delta * (1 - delta)))
        variance = items * ((root - b) / (2 * items) + delta * (1 - delta))
        return items * delta - (gained - lost) - _Z * math.sqrt(max(0.0, variance))

    return 100 * float(optimize.brentq(excess, (gained - lost) / items + 1e-9, 1.0))


def _detectable(swapped: int, items: int, alpha: float) -> float | None:
    """With `swapped` items moving each way by chance, and the drop's items lost on top."""
    z_alpha, z_power = float(special.ndtri(1 - alpha)), float(special.ndtri(POWER))

    def margin(drop: float) -> float:
        changed = drop + 2 * swapped / items
        needed = z_alpha * math.sqrt(changed) + z_power * math.sqrt(max(0.0, changed - drop**2))
        return drop * math.sqrt(items) - needed

    if margin(1.0) <= 0 or _mid_p(0, items) >= alpha:
        return None
    return 100 * float(optimize.brentq(margin, 1e-9, 1.0))
