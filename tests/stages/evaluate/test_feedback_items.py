"""Held-out feedback is no fair sample of the traffic."""

from types import SimpleNamespace

import pytest

from tests.stages.data.rig import Shards, assistant, prose, qa, user
from tests.stages.data.said import MIXED, give
from tests.tiny import write_jsonl
from xtrain_dagster.inference.answering import Answering
from xtrain_dagster.inference.calibration import Calibration
from xtrain_dagster.pipeline.drift.reference import _marks
from xtrain_dagster.recipe.evaluation import VALIDATION_LOSS, Regression
from xtrain_dagster.stages.data.eval_sets import test_set
from xtrain_dagster.stages.data.eval_sets.accepted import Accepted, accepted_on
from xtrain_dagster.stages.data.eval_sets.items import HELD_OUT, Item, read_items, validation_items
from xtrain_dagster.stages.evaluate.ancestors import Inherited
from xtrain_dagster.stages.evaluate.calibrating import calibrate
from xtrain_dagster.stages.evaluate.feedback_items import feedback_caveats
from xtrain_dagster.stages.evaluate.gate import Rival, assess
from xtrain_dagster.stages.evaluate.rules import Rules
from xtrain_dagster.stages.evaluate.scores import ModelScores, TaskScores
from xtrain_dagster.stages.evaluate.suites import own_task
from xtrain_dagster.stages.evaluate.wording import against_live


def suite(ordinary, feedback, metric="exact_match"):
    """The right answer is always `a`."""
    same = {"task": "own", "prompt": "", "text": "", "reference": "a", "reply": assistant("a")}
    items = [
        Item(id=str(n), messages=[user(f"q{n}")], from_feedback=n >= ordinary, **same)
        for n in range(ordinary + feedback)
    ]
    task = own_task("own", "suite", metric, items)
    return test_set.TestSet(task=task, items=items, marking=test_set.Marking())


def scores(test, is_right):
    answers = tuple("a" if is_right(int(item.id)) else "b" for item in test.items)
    marks = TaskScores.of_marks(test.task, [100 * (each == "a") for each in answers], answers)
    return marks.model_copy(update={"probabilities": (0.9,) * len(answers)})


def calibrated(*tests):
    """Of a model that is right on nine in ten of the first hundred items, and on no other."""
    scorer = SimpleNamespace(
        tests=tests,
        answering=Answering(labels=("a", "b")),
        job=SimpleNamespace(recipe=SimpleNamespace(gates_on_validation=True)),
        score=lambda _, test: scores(test, lambda n: n < 100 and n % 10),
    )
    return calibrate(scorer, None, Inherited(set(), []))


@pytest.mark.parametrize("metric", ["exact_match", "loss"])
def test_confidence_is_fitted_as_if_there_were_no_feedback(metric):
    found, plain = calibrated(suite(100, 100, metric)), calibrated(suite(100, 0, metric))
    assert found.calibration.confidence(0.9) == pytest.approx(0.9, abs=0.001)
    assert (found.confidence, found.on) == (plain.confidence, plain.on)


def test_with_only_feedback_held_out_nothing_is_fitted_and_the_run_says_so():
    found = calibrated(suite(0, 100))
    assert (found.calibration, found.confidence) == (Calibration(), None)
    assert "all that is held out came as feedback" in next(found.notices())
    assert calibrated(suite(0, 100), suite(30, 0, "loss")).confidence.items == 30


def test_the_report_and_drift_set_feedback_apart_also_in_a_test_that_was_taken_over():
    first = Accepted.from_stored(accepted_on([suite(100, 50)], None).as_stored(), "")
    test = accepted_on([suite(100, 0)], None, first).tests[0].with_task(labelled=True)
    new, old = (
        ModelScores(weights="", tasks={"own": scores(test, is_right)})
        for is_right in (lambda n: 20 <= n < 140, lambda n: 10 <= n < 100)
    )
    rivals = [Rival("live", "release 1", old)]
    report = assess(Rules([test.task], Regression(), 0), new, rivals, {"own": test.items})
    (sentence,) = against_live(report)
    assert "80.0 against 60.0" in sentence
    assert "On the 100 that did not come as feedback: 80.0 against 90.0, 10.0" in sentence
    assert "50 of its 150 items came as feedback" in next(feedback_caveats(report))
    marks = _marks(report, new)
    assert (marks.wanted, marks.given, marks.right) == ({"a": 100}, {"a": 80, "b": 20}, {"a": 80})


def test_an_item_is_feedback_unless_the_files_have_its_prompt(bench):
    prompts = [prose(n, 5) for n in range(120)]
    write_jsonl(bench.data / "rows.jsonl", [qa(p, "ab"[n % 2]) for n, p in enumerate(prompts[:60])])
    give(bench, *((f"c{n}", prompt, "x", "a") for n, prompt in enumerate(prompts)))
    held = {"data.test_split": 0.2, "data.eval_split": 0.4, "eval.suites": [{"name": "own"}]}
    folder = Shards(bench, MIXED | held | {"data.labels": "auto"}).path
    items = read_items(folder)
    for side in (items[HELD_OUT], items[VALIDATION_LOSS], validation_items(folder)):
        marks = {(item.prompt in prompts[60:], item.from_feedback) for item in side}
        assert marks == {(False, False), (True, True)}
