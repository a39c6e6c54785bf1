"""Fitting a calibration, and how well it does on items that it was not fitted on."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import expit

from xtrain_dagster.inference.calibration import Calibration, log_odds
from xtrain_dagster.stages.evaluate.figures import Confidence, Coverage

FOLDS, BINS = 10, 10
THRESHOLDS = (0.0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)
UNCHANGED, SPREAD = np.array([1.0, 0.0]), np.array([0.5, 1.0])
"""The prior on the slope and the intercept. It keeps both finite when every answer is right."""
LEAST_SLOPE = 0.05
"""A likelier label is never given less confidence."""

Numbers = Sequence[float] | NDArray[np.float64]


def fit(probabilities: Numbers, right: Numbers) -> Calibration:
    """Platt's scaling. `right` is each answer's mark, from 0 to 1."""
    marks = np.asarray(right, float)
    features = np.array([(log_odds(each), 1.0) for each in probabilities]).reshape(-1, 2)

    def cost(line: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        odds, away = features @ line, (line - UNCHANGED) / SPREAD
        value = np.sum(np.logaddexp(0, odds) - marks * odds) + away @ away / 2
        return float(value), features.T @ (expit(odds) - marks) + away / SPREAD

    bounds = [(LEAST_SLOPE, None), (None, None)]
    slope, intercept = minimize(cost, UNCHANGED, jac=True, method="L-BFGS-B", bounds=bounds).x
    return Calibration(slope=slope, intercept=intercept, rows=len(marks))


def cross_fitted(probabilities: Numbers, right: Numbers, prompts: Sequence[int]) -> list[float]:
    """Each item's confidence, by a fit that saw no item with its prompt. `prompts` are hashes."""
    raw, marks = np.asarray(probabilities), np.asarray(right)
    folds = np.array([each % FOLDS for each in prompts])
    fits = {fold: fit(raw[folds != fold], marks[folds != fold]) for fold in {*folds}}
    return [fits[fold].confidence(each) for fold, each in zip(folds, raw, strict=True)]


def calibration_error(confidences: Numbers, right: Numbers) -> float:
    """The mean gap between confidence and accuracy, over ten bins of equal width."""
    sure = np.asarray(confidences)
    bins = np.minimum(sure * BINS, BINS - 1).astype(int)
    return float(np.abs(np.bincount(bins, sure - np.asarray(right))).sum() / len(sure))


def figures(probabilities: Numbers, right: Numbers, prompts: Sequence[int]) -> Confidence:
    sure, marks = np.array(cross_fitted(probabilities, right, prompts)), np.asarray(right)
    coverage = {}
    for threshold in THRESHOLDS:
        taken = marks[sure >= threshold]
        accuracy = float(taken.mean()) if len(taken) else None
        coverage[f"{threshold:g}"] = Coverage(answered=len(taken) / len(marks), right=accuracy)
    return Confidence(
        items=len(marks),
        calibration_error=calibration_error(sure, marks),
        uncalibrated_error=calibration_error(probabilities, marks),
        at=coverage,
    )
