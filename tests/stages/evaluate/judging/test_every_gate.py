"""A judge on held-out rows, on an export, on earlier releases' items, and in the plan."""

import pytest

from tests.product import (
    GATED,
    MORE,
    TEST,
    TRAIN,
    built,
    gated_recipe,
    mislabelled,
    run_here,
    xtrain_json,
)
from tests.stages.evaluate.judging.judges import ALWAYS_RIGHT, by_topic, judging, shown
from tests.stages.evaluate.judging.test_judged_gate import judged, live_number
from tests.teacher import endpoint
from tests.tiny import write_jsonl
from xtrain_dagster.releases.verdict import REPORT
from xtrain_dagster.stages.data.eval_sets.items import HELD_OUT, read_items
from xtrain_dagster.stages.evaluate.report import Report
from xtrain_dagster.stages.evaluate.scores import SCORES, ModelScores

pytestmark = pytest.mark.slow


def true_points(stage, references, name="topics"):
    """What a judge that is right gives the stage's answers, beside what it was given."""
    scores = ModelScores.read(stage.path / SCORES).tasks[name]
    pairs = zip(scores.answers, references, strict=True)
    return tuple(100.0 * answer.strip().endswith(right) for answer, right in pairs), scores.values


def test_held_out_rows_are_judged_and_the_plan_bounds_their_marks(bench, capsys):
    def shares():
        return xtrain_json(capsys, "plan", "tiny")[1]["asked"]["eval.judge"]["shares"]

    with endpoint(ALWAYS_RIGHT) as judge:
        changes = judged(judge) | {"eval.suites": [{"name": "topics", "metric": "judge"}]}
        recipe = gated_recipe(bench, changes | {"data.test_split": 0.3})
        assert [share["spending"] for share in shares()] == [None] * 3
        shards = run_here(recipe, to="dataset_shards").stages["dataset_shards"]
        items = read_items(shards.path)[HELD_OUT]
        test, *marks = (share["spending"]["requests"] for share in shares())
        assert marks == [len(items)] * 2
        built(run_here(recipe, to="judge_test"))
        assert len(judge.requests) == test
        outcome = run_here(recipe)
    assert "published_listing" in built(outcome)
    assert len(judge.requests) <= test + sum(marks)
    assert {shown(body).question for body in judge.requests} == {item.prompt for item in items}
    expected, given = true_points(outcome.stages["eval_report"], [item.label for item in items])
    assert given == expected
    assert sum(given) > 50 * len(items)


def test_the_judge_marks_an_export_beside_the_unquantized_model(released):
    with endpoint(ALWAYS_RIGHT) as judge:
        changes = GATED | judged(judge) | {"quantize.enabled": True}
        stages = released.build("quantized_weights", changes)
    export = stages["quantized_weights"]
    expected, given = true_points(export, [row["completion"] for row in TEST])
    assert given == expected
    report = Report.read(export.path / REPORT)
    assert (report.verdict, report.judging.judge) == ("pass", "scripted")
    unquantized = stages["eval_report"].output.metrics["tasks"]["topics"]["score"]
    assert report.tasks[0].against("unquantized").score == unquantized > 50


def test_the_champion_is_marked_and_refuses_a_model_as_bad_as_the_live_one(bench, capsys):
    with endpoint(ALWAYS_RIGHT) as judge:
        recipe = gated_recipe(bench, judged(judge))
        built(run_here(recipe))
        write_jsonl(bench.data / "rows.jsonl", mislabelled(TRAIN))
        assert run_here(recipe, accept_data=True).exit_code == 3
        built(run_here(recipe, accept_data=True, override_reason="To see what follows."))
        assert live_number(bench) == 2
        recipe = gated_recipe(bench, judged(judge) | {"train.schedule.epochs": 15})
        shares = xtrain_json(capsys, "plan", "tiny")[1]["asked"]["eval.judge"]["shares"]
        assert shares[-1]["spending"]["requests"] == 3 * len(TEST)
        outcome = run_here(recipe, accept_data=True)
    assert outcome.exit_code == 3
    assert "topics" in outcome.error
    assert "for the champion (release 1)" in outcome.error
    assert live_number(bench) == 2


def test_a_new_judge_must_pass_on_the_releases_own_items(bench):
    with endpoint(ALWAYS_RIGHT) as judge:
        built(run_here(gated_recipe(bench, judged(judge))))
    write_jsonl(bench.data.parent / "test.jsonl", MORE)
    old = {row["prompt"] for row in TEST}
    with endpoint(judging(lambda case: case.question in old or by_topic(case))) as lax:
        outcome = run_here(gated_recipe(bench, judged(lax, model="lax")))
    assert outcome.exit_code == 3
    assert "topics of release 1 cannot be scored: the judge lax fails its test" in outcome.error
