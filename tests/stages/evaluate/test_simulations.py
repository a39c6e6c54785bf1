"""Smaller runs of the simulations whose figures docs/benchmarks.md gives."""

import numpy as np
import pytest

from benchmarks import gate_simulation as simulation


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_equal_models_disagree_on_8_items_in_100(rng):
    marks = np.array([simulation.model(rng, simulation.chances(450)) for _ in range(200)])
    assert (marks[:100] != marks[100:]).mean() == pytest.approx(0.08, abs=0.005)
    assert marks.mean() == pytest.approx(0.8, abs=0.002)


@pytest.mark.parametrize(
    ("items", "drop", "worse", "equal"),
    [(20, 20, 0.05, 0.65), (60, 10, 0.1, 0.75), (450, 5, 0.1, 0.95)],
)
def test_few_worse_models_and_most_equal_ones_go_live(items, drop, worse, equal):
    assert simulation.share_going_live(items, drop) <= worse
    assert simulation.share_going_live(items, 0) >= equal


def test_a_drop_of_10_points_is_refused_99_times_in_100():
    assert simulation.share_going_live(450, 10) <= 0.01


def test_a_nightly_slide_is_stopped_within_7_points_95_times_in_100(rng):
    assert simulation.slides_stopped(rng, 200)[0] >= 0.95


@pytest.mark.parametrize("drop", [0, 10])
def test_the_interval_covers_the_true_difference_95_times_in_100(rng, drop):
    assert simulation.intervals_covering(rng, 1000, drop) == pytest.approx(0.95, abs=0.02)
