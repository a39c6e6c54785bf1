import math

import pytest

from tests.stages.evaluate.scoring import loss_task, marks, right, task, verdict
from xtrain_dagster.stages.data.eval_sets.items import Item
from xtrain_dagster.stages.evaluate.report import Report
from xtrain_dagster.stages.evaluate.scores import ModelScores, TaskScores

INTENT = [task()]


def intent(count, **options):
    return {"intent": right(count, **options)}


def test_any_drop_below_the_threshold_from_the_baseline_is_refused_with_its_numbers():
    report = verdict(INTENT, intent(355), baseline=intent(360))
    assert report.verdict == "fail"
    assert report.reasons[0].startswith("intent: 78.9 against 80.0 for the baseline")
    assert "-1.1 points" in report.reasons[0]


def test_a_difference_equal_to_the_threshold_passes():
    report = verdict([task(items=100)], intent(56, items=100), baseline=intent(57, items=100))
    assert report.verdict == "pass"


def test_a_positive_threshold_demands_a_gain():
    rule = {"threshold_pct": 5}
    assert verdict(INTENT, intent(380), rule, baseline=intent(360)).verdict == "fail"
    assert verdict(INTENT, intent(383), rule, baseline=intent(360)).verdict == "pass"


@pytest.mark.parametrize("role", ["live", "champion", "unquantized"])
def test_within_the_margin_another_model_refuses_only_a_clear_drop(role):
    noisy = verdict(INTENT, intent(350, start=30), baseline=intent(9), **{role: intent(360)})
    clear = verdict(INTENT, intent(350), baseline=intent(9), **{role: intent(360)})
    assert noisy.tasks[0].against(role).delta == clear.tasks[0].against(role).delta
    assert (noisy.verdict, clear.verdict) == ("pass", "fail")
    assert "77.8 against 80.0" in clear.reasons[0]


def test_past_the_margin_the_live_release_refuses_a_drop_that_is_not_clear():
    def against(role, count, regression=None):
        return verdict(INTENT, intent(count, start=30), regression, **{role: intent(360)})

    assert [against("live", count).verdict for count in (349, 348)] == ["pass", "fail"]
    assert "past the margin of -2.5 points" in against("live", 348).reasons[0]
    assert against("champion", 348).verdict == "pass"
    assert against("live", 348, {"release_threshold_pct": -3}).verdict == "pass"


def test_on_20_items_a_fall_from_90_to_55_is_refused():
    small = [task(items=20)]
    report = verdict(small, intent(11, items=20, start=8), live=intent(18, items=20))
    assert "55.0 against 90.0 for the live release" in report.reasons[0]


def test_on_a_small_test_a_tie_that_hides_many_lost_items_is_refused():
    def swapping(count, items):
        candidate, live = (intent(items // 2, items=items, start=n) for n in (count, 0))
        return verdict([task(items=items)], candidate, live=live).verdict

    assert [swapping(3, 20), swapping(4, 20), swapping(8, 40)] == ["pass", "fail", "pass"]


@pytest.mark.parametrize(
    ("before", "rise", "expected"),
    [(0.05, 0.02, "pass"), (0.05, 0.03, "fail"), (1.5, 0.03, "fail")],
)
def test_a_loss_may_rise_until_each_token_is_two_and_a_half_percent_less_likely(
    before, rise, expected
):
    noisy = marks([before + rise + (-0.05, 0.05)[n % 2] for n in range(4)])
    live = {"validation_loss": marks([before] * 4)}
    report = verdict([loss_task(items=4)], {"validation_loss": noisy}, live=live)
    assert (report.tasks[0].against("live").clear, report.verdict) == (None, expected)


@pytest.mark.parametrize(
    ("count", "regression", "expected"),
    [(28, {}, "fail"), (31, {}, "fail"), (32, {}, "pass"), (28, {"threshold_pct": -5}, "pass")],
)
def test_the_commonest_answer_must_be_beaten(count, regression, expected):
    rivals = {"baseline": intent(0, items=100), "trivial": intent(31, items=100)}
    report = verdict([task(items=100)], intent(count, items=100), regression, **rivals)
    assert report.verdict == expected


def labelled(labels, **slices):
    return [
        Item(task="intent", id=str(n), prompt="", text="", reference=label, slices=slices)
        for n, label in enumerate(labels)
    ]


def test_a_label_that_collapses_is_refused_though_the_total_holds():
    tasks, items = [task(items=100, labelled=True)], {"intent": labelled("a" * 5 + "b" * 95)}
    answers = ["b"] * 4 + ["a"] + ["b"] * 85 + ["a"] * 10
    candidate = {"intent": marks(right(86, 100, start=4).values, answers=answers)}
    report = verdict(tasks, candidate, items=items, live=intent(86, items=100))
    assert report.reasons == (
        "intent: label 'a' collapsed, to 20.0 against 100.0 for the live release (live) on its "
        "5 items.",
    )
    assert [(s.value, s.items, round(s.score)) for s in report.tasks[0].slices] == [
        ("a", 5, 20),
        ("b", 95, 89),
    ]
    confusions = [(c.label, c.answer, c.items) for c in report.tasks[0].confusions]
    assert confusions == [("b", "a", 10), ("a", "b", 4)]
    two_lost = intent(86, items=100, start=2)
    assert verdict(tasks, two_lost, items=items, live=intent(86, items=100)).verdict == "pass"


def test_a_column_is_sliced_in_the_same_way():
    items = {"intent": labelled("a" * 5, language="pl") + labelled("a" * 95, language="en")}
    report = verdict(
        [task(items=100)], intent(86, items=100, start=4), items=items, live=intent(86, items=100)
    )
    assert "language 'pl' collapsed" in report.reasons[0]


def test_a_clear_drop_within_the_threshold_passes():
    assert verdict(INTENT, intent(352), unquantized=intent(360)).verdict == "pass"
    assert verdict(INTENT, intent(352), live=intent(360)).verdict == "fail"


def test_the_level_is_divided_among_the_tasks():
    # Six lost and none gained: p = 1/128.
    assert verdict(INTENT, intent(354), live=intent(360)).verdict == "fail"
    other = {"other": right(9)}
    two = verdict([task(), task("other")], intent(354) | other, live=intent(360) | other)
    assert (two.verdict, two.alpha) == ("pass", 0.005)


def test_a_task_may_have_its_own_threshold_or_only_be_reported():
    def with_own(own):
        return verdict(INTENT, intent(300), {"per_task": {"intent": own}}, baseline=intent(360))

    assert with_own(-15).verdict == "pass"
    assert with_own(-10).verdict == "fail"
    assert with_own("report_only").verdict == "ungated"


def test_nothing_to_score_is_ungated():
    assert verdict([], {}, baseline={}).verdict == "ungated"


@pytest.mark.parametrize(
    ("scores", "words"),
    [
        ({}, "has no score"),
        ({"intent": marks([math.nan] + [100.0] * 449)}, "not a number"),
        ({"intent": marks([math.inf] * 450)}, "not a number"),
        ({"intent": right(450).model_copy(update={"fingerprint": "older"})}, "other items"),
    ],
)
def test_a_score_that_is_missing_or_no_number_is_refused_on_either_side(scores, words, tmp_path):
    for report in (
        verdict(INTENT, scores, baseline=intent(0)),
        verdict(INTENT, intent(450), baseline=scores),
        verdict(INTENT, intent(450), baseline=intent(0), champion=scores),
    ):
        report.write(tmp_path / "report.json")
        stored = Report.read(tmp_path / "report.json")
        assert stored.verdict == "fail"
        assert stored.reasons[0].startswith("intent: ")
        assert words in stored.reasons[0]


def test_a_nan_is_still_one_after_it_is_stored(tmp_path):
    nan = TaskScores.not_a_number(task())
    ModelScores(weights="w", tasks={"intent": nan}).write(tmp_path / "scores.json")
    assert math.isnan(ModelScores.read(tmp_path / "scores.json").tasks["intent"].values[0])


def test_validation_loss_counts_against_the_live_release_beside_any_other_task():
    low, high = ({"validation_loss": marks([loss] * 40)} for loss in (2.0, 2.2))
    alone = verdict([loss_task()], high, baseline=high, live=low)
    assert "2.2 against 2 for the live release" in alone.reasons[0]
    assert "-10.0%" in alone.reasons[0]
    both, same = [task("mmlu", source="harness"), loss_task()], {"mmlu": right(360)}
    assert verdict(both, same | high, baseline=same | high, live=same | low).verdict == "fail"
    assert verdict(both, same | high, baseline=same | low).verdict == "fail"
    assert verdict(both, same | high, unquantized=same | low).verdict == "pass"


def test_a_metric_that_is_better_when_lower_is_compared_that_way():
    errors = [task(higher_is_better=False)]
    assert verdict(errors, intent(50), baseline=intent(100)).verdict == "pass"
    assert verdict(errors, intent(100), baseline=intent(50)).verdict == "fail"


def test_the_champion_is_beaten_only_by_a_clear_gain_that_costs_no_other_task():
    tasks, champion = [task(), task("other")], intent(360) | {"other": right(360)}

    def beats(first, second):
        return verdict(tasks, {"intent": first, "other": second}, champion=champion).beats_champion

    assert beats(right(400), right(360))
    assert not beats(right(364), right(360))
    assert not beats(right(400), right(348, start=30))
