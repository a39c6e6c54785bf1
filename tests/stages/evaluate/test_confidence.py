"""Calibration, on made-up answers whose true chances are known."""

import numpy as np
import pytest
from scipy.special import expit

from xtrain_dagster.inference.calibration import Calibration
from xtrain_dagster.stages.evaluate.confidence import calibration_error, cross_fitted, figures, fit
from xtrain_dagster.stages.evaluate.figures import Confidence, Coverage


def too_sure(count):
    """Probabilities whose log-odds are twice the true ones, plus 2."""
    rng = np.random.default_rng(0)
    odds = rng.normal(1.5, 1.5, count)
    return expit(2 * odds + 2), (rng.random(count) < expit(odds)).astype(float)


def test_the_fit_finds_the_true_line_and_mends_the_error():
    probabilities, right = too_sure(4000)
    found = fit(probabilities, right)
    assert (found.slope, found.intercept) == pytest.approx((0.5, -1), abs=0.1)
    shown = figures(probabilities, right, range(4000))
    assert shown.calibration_error < 0.03 < 0.1 < shown.uncalibrated_error
    assert shown.at["0.9"].right >= 0.9 > shown.at["0"].right


def test_few_rows_change_little_and_none_nothing():
    assert fit([], []) == Calibration()
    assert fit([0.9, 0.8, 0.99], [1, 1, 1]).confidence(0.8) == pytest.approx(0.8, abs=0.08)


@pytest.mark.parametrize("right", [[1] * 200, [0] * 200, [1] * 100 + [0] * 100])
def test_a_likelier_label_never_gets_less_confidence(right):
    found = fit(np.linspace(0.3, 1, 200), right)
    confidences = [found.confidence(each) for each in (0, 0.3, 0.6, 0.9, 0.999)]
    assert confidences == sorted({*confidences})
    assert found.confidence(0.65) == pytest.approx(np.mean(right), abs=0.1)


def test_an_items_own_mark_and_its_twins_do_not_move_its_confidence():
    probabilities, right = too_sure(50)
    prompts, flipped = [0, 0, *range(2, 50)], right.copy()
    flipped[:2] = 1 - flipped[:2]
    before, after = (cross_fitted(probabilities, marks, prompts) for marks in (right, flipped))
    assert before[:2] == after[:2]
    assert before[2] != after[2]


def test_the_error_is_the_gap_in_each_bin_weighted_by_its_items():
    # Two at 0.62 on average with one right, and two at 0.975 with both right.
    error = calibration_error([0.61, 0.63, 0.95, 1.0], [1, 0, 1, 1])
    assert error == pytest.approx((0.12 + 0.025) / 2)


@pytest.mark.parametrize(
    ("answered", "right", "words"),
    [
        (0.81, 0.997, "answers 81% of the 450 held-out items and gets 99% of those right."),
        (0, None, "answers none of the 450 held-out items."),
    ],
)
def test_the_sentence_claims_no_more_than_was_found(answered, right, words):
    at = {"0.9": Coverage(answered=answered, right=right)}
    shown = Confidence(items=450, calibration_error=0.02, uncalibrated_error=0.1, at=at)
    assert words in shown.sentence()
