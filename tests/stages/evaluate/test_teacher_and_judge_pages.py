import json

import pytest
from markdown_it import MarkdownIt

from tests.stages.evaluate.scoring import marks, task, verdict
from tests.stages.evaluate.test_pages import MARKUP
from xtrain_dagster.stages.data.eval_sets import test_set
from xtrain_dagster.stages.data.eval_sets.items import Item
from xtrain_dagster.stages.evaluate.figures import Confidence, Coverage, Side, SideBySide
from xtrain_dagster.stages.evaluate.judged_answers import judging_of
from xtrain_dagster.stages.evaluate.judging.results import (
    JudgeResults,
    KindResult,
    PeopleAgreement,
    SuiteResult,
)
from xtrain_dagster.stages.evaluate.pages import HTML, write_pages
from xtrain_dagster.stages.evaluate.scores import ModelScores
from xtrain_dagster.store.entry import PAGE

JUDGED = task("help", 100, metric="judge")
ITEMS = [
    Item(task="help", id=str(n), prompt=f"question {n}", text="", reference="") for n in range(100)
]
RESULTS = JudgeResults(
    judge="<i>large</i>",
    suites=[
        SuiteResult(
            suite="help",
            kinds=[
                KindResult(kind="padded answers", is_right=False, asked=20, errors=1, allowed=2)
            ],
            people=PeopleAgreement(
                answers=745,
                agreement=0.8,
                kappa=0.6,
                beats_chance=True,
                substring_agreement=0.7,
                substring_kappa=0.4,
            ),
        )
    ],
)
BESIDE = SideBySide(
    teacher_name="<i>huge</i>",
    items=100,
    teacher=Side(
        score=90,
        seconds_per_answer=1.5,
        prompt_tokens_per_1000=120_000,
        reply_tokens_per_1000=30_000,
        cost_per_1000=0.54,
    ),
    student=Side(score=40, seconds_per_answer=0.025, device="MI300X"),
    delta=-50,
    interval=(-60, -39),
    timed_items=100,
    teacher_failures={"refused": 2},
)


def judged(wrong):
    scores = marks([0.0] * wrong + [100.0] * (100 - wrong), answers=["<b>long</b> " * 40] * 100)
    reasons = [f"It is off: {MARKUP}"] * wrong + ["It will do."] * (100 - wrong)
    return scores.model_copy(update={"reasons": tuple(reasons)})


def report_of(wrong, beside=BESIDE, **rivals):
    own = {"help": judged(wrong)}
    report = verdict([JUDGED], own, items={"help": ITEMS}, **rivals)
    test = test_set.TestSet(task=JUDGED, items=ITEMS, marking=test_set.Marking())
    judging = judging_of(RESULTS, [test], ModelScores(weights="new", tasks=own))
    return report.model_copy(update={"judging": judging, "side_by_side": {"help": beside}})


@pytest.fixture(params=[HTML, PAGE])
def rendered(request, tmp_path):
    def render(report):
        write_pages(report, tmp_path)
        text = (tmp_path / request.param).read_text()
        return text if request.param == HTML else MarkdownIt().enable("table").render(text)

    return render


def test_a_model_that_passes_still_shows_the_judge_its_test_and_its_reasons(rendered):
    report = report_of(60, baseline={"help": judged(90)})
    assert report.verdict == "pass"
    page = rendered(report)
    for shown in ("marked by &lt;i&gt;large", "Padded answers", "80.0%", "70.0%", "of 60 answers"):
        assert shown in page
    assert "It is off: &lt;/td&gt;&lt;img" in page
    assert not any(tag in page for tag in ("<img", "<script", "<i>", "<strong>", "<b>long"))
    sample = report.judging.samples["help"].items
    assert [item.id for item in sample if item.is_right] == [str(n) for n in range(60, 100, 4)]
    assert report.metrics().tasks["help"].judge == "<i>large</i>"


def test_an_answer_that_got_worse_has_the_reasons_for_both_marks(rendered):
    page = rendered(report_of(60, live={"help": judged(0)}))
    assert "The judge: It will do." in page
    assert "The judge: It is off" in page


def test_the_teacher_and_the_student_have_a_score_a_time_and_a_cost(rendered):
    page = rendered(report_of(60))
    for shown in ("1.5 s", "25 ms", "0.54 by", "120,000 prompt", "25.0 s of MI300X", "2 refused"):
        assert shown in page


def test_what_was_not_measured_is_unknown(rendered):
    beside = BESIDE.model_copy(update={"teacher": Side(score=90, seconds_per_answer=None)})
    assert rendered(report_of(60, beside)).count(">unknown<") == 2


def test_confidence_in_a_teachers_answers_is_not_said_to_be_right():
    at = {"0.9": Coverage(answered=0.5, right=0.98)}
    found = Confidence(
        items=200, calibration_error=0.01, uncalibrated_error=0.1, at=at, agreement_with="big"
    )
    assert "50% of the 200 held-out items and agrees with big on 98% of those." in found.sentence()


def test_what_a_reports_identity_is_hashed_from_has_nothing_of_teachers_without_one():
    old, new = (marks([mark] * 100, answers=["a"] * 100) for mark in (100.0, 0.0))
    report = verdict([task("help", 100)], {"help": new}, items={"help": ITEMS}, live={"help": old})
    (found,) = report.model_dump(mode="json")["tasks"]
    assert {*found["comparisons"][0]["flips"][0]} == {
        "id",
        "prompt",
        "reference",
        "before",
        "after",
    }
    assert not {"agreement_with", "judge"} & {
        *found["task"],
        *report.metrics().as_json()["tasks"]["help"],
    }
    assert "side_by_side" not in json.dumps(report.metrics().as_json())
