import math

import numpy as np
import pytest
from scipy import stats

from tests.stages.evaluate.scoring import loss_task, marks, right, task
from xtrain_dagster.stages.evaluate.paired import compare, right_or_wrong, score_interval


def test_the_test_is_mcnemars_mid_p():
    expected = stats.binom.cdf(10, 35, 0.5) - stats.binom.pmf(10, 35, 0.5) / 2
    found = right_or_wrong(25, 10, 450, 0.01)
    assert (found.p_drop, found.p_gain) == pytest.approx((expected, 1 - expected))


def test_with_no_change_the_interval_is_tangos_closed_form():
    bound = 100 * 1.959964**2 / (30 + 1.959964**2)
    assert right_or_wrong(0, 0, 30, 0.01).interval == pytest.approx((-bound, bound), abs=1e-4)


def test_the_interval_holds_the_difference_for_every_small_table():
    for items in (1, 2, 8):
        for lost in range(items + 1):
            for gained in range(items - lost + 1):
                found = right_or_wrong(lost, gained, items, 0.01)
                assert -100 <= found.interval[0] <= found.delta <= found.interval[1] <= 100


def test_a_scores_interval_is_wilsons():
    wilson = stats.binomtest(360, 450).proportion_ci(method="wilson")
    assert score_interval(task(), right(360)) == pytest.approx(
        (100 * wilson.low, 100 * wilson.high)
    )


def test_partial_marks_get_the_paired_t_test():
    rng = np.random.default_rng(0)
    old = rng.uniform(20, 80, 60)
    new = old + rng.normal(-1, 4, 60)
    found = compare(task(), marks(list(new)), marks(list(old)), 0.01)
    assert found.p_drop == pytest.approx(stats.ttest_rel(new, old, alternative="less").pvalue)
    assert found.interval == pytest.approx(tuple(stats.ttest_rel(new, old).confidence_interval()))


def test_three_items_that_all_fall_alike_are_not_a_clear_drop():
    found = compare(task(), marks([10.0] * 3), marks([60.0] * 3), 0.01)
    assert (found.p_drop, found.detectable) == (1 / 8, None)


def test_a_loss_is_compared_by_its_total_so_that_tokenizers_may_differ():
    found = compare(loss_task(), marks([9.0, 18.0], [3, 6]), marks([10.0, 20.0], [5, 10]), 0.01)
    assert found.delta == pytest.approx(10)


def test_a_perplexity_is_compared_by_its_ratio():
    perplexity = task(unit="perplexity", higher_is_better=False)
    new, old = (marks([math.log(value) * 4] * 2, [4, 4]) for value in (15, 20))
    assert new.score(perplexity) == pytest.approx(15)
    assert compare(perplexity, new, old, 0.01).delta == pytest.approx(25)


def test_the_detectable_drop_is_found_about_four_times_in_five():
    drop = right_or_wrong(18, 18, 450, 0.01).detectable / 100
    tables = np.random.default_rng(0).multinomial(450, [0.04 + drop, 0.04, 0.92 - drop], 1000)
    found = [right_or_wrong(lost, gained, 450, 0.01).p_drop < 0.01 for lost, gained, _ in tables]
    assert np.mean(found) == pytest.approx(0.8, abs=0.04)


def test_the_interval_of_a_loss_covers_the_true_difference():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(1000):
        tokens = rng.integers(2, 200, 150)
        old = tokens * rng.gamma(4, 0.5, 150)
        new = old * rng.normal(0.97, 0.1, 150)
        pair = (marks(list(losses), tokens.tolist()) for losses in (new, old))
        low, high = compare(loss_task(), *pair, 0.01).interval
        covered += low <= 3 <= high
    assert covered / 1000 == pytest.approx(0.95, abs=0.02)
