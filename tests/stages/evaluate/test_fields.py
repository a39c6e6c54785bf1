import json

import pytest

from tests.stages.evaluate.scoring import marks, task, verdict
from xtrain_dagster.inference.engine import UNENDED
from xtrain_dagster.stages.data.eval_sets.items import Item
from xtrain_dagster.stages.evaluate.pages import HTML, write_pages
from xtrain_dagster.store.entry import PAGE


def report_on(references, answers, metric="json_match", **rivals):
    def scored(own):
        texts = [each if isinstance(each, str) else json.dumps(each) for each in own]
        points = [100.0 * (a == b) for a, b in zip(own, references, strict=True)]
        return {"orders": marks(points, answers=texts)}

    items = [
        Item(task="orders", id=str(n), prompt="", text="", reference=json.dumps(each))
        for n, each in enumerate(references)
    ]
    tasks = [task("orders", len(items), metric=metric)]
    others = {role: scored(own) for role, own in rivals.items()}
    return verdict(tasks, scored(answers), items={"orders": items}, **others)


def shares(fields):
    return {(each.value, each.items): each.score for each in fields}


def test_each_field_has_the_share_of_the_items_that_got_it_right():
    first = {"to": {"city": "Oslo"}, "lines": [{"n": 1}, {"n": 2}], "paid": True, "a.b": [1]}
    second = {"to": None, "lines": [], "paid": False, "a.b": [2], "note": "soon"}
    answers = [
        first | {"paid": 1, "note": "invented"},
        second | {"to": {"city": "Rome"}},
        first | {"lines": [{"n": 2}, {"n": 1}]},
        UNENDED + json.dumps(second),
    ]
    (orders,) = report_on([first, second] * 2, answers).tasks
    assert shares(orders.fields) == {
        ("to.city", 4): 50,
        ("to.city", 2): 100,
        ("lines[].n", 4): 50,
        ("lines[].n", 2): 50,
        ("paid", 4): 50,
        ("['a.b']", 4): 75,
        ("note", 4): 50,
        ("note", 2): 50,
    }


def test_answers_that_are_no_objects_have_no_fields():
    assert report_on(["7", "8"], ["7", "8"]).tasks[0].fields == ()


def orders(urgent=lambda n: n % 2 == 0, summary="other words", vip=True):
    return [
        {"urgent": urgent(n), "<b>summary": summary} | ({"vip": vip} if n < 6 else {})
        for n in range(100)
    ]


@pytest.mark.parametrize(
    ("broken", "reason"),
    [
        (orders(urgent=lambda _: True), "field 'urgent' collapsed, to 50.0 against 100.0"),
        (orders(vip=False), "given field 'vip' collapsed, to 0.0 against 100.0"),
    ],
)
def test_a_field_that_collapses_refuses_though_no_answer_was_wholly_right(broken, reason):
    references = orders(summary="these words")
    report = report_on(references, broken, live=orders())
    assert report.tasks[0].against("live").delta == 0
    (said,) = report.reasons
    assert reason in said
    assert report_on(references, broken, "mine:mark", live=orders()).verdict == "pass"


def test_a_field_that_moves_by_a_few_items_passes():
    slipped = orders(urgent=lambda n: n % 2 == 0 or n < 8)
    assert report_on(orders(summary="these words"), slipped, live=orders()).verdict == "pass"


def test_both_pages_show_a_field_beside_the_live_releases_and_the_baselines(tmp_path):
    quarter = orders(urgent=lambda n: n % 4 == 0)
    report = report_on(orders(), orders(), live=quarter, baseline=["Hello"] * 100)
    write_pages(report, tmp_path)
    page, html = ((tmp_path / name).read_text() for name in (PAGE, HTML))
    assert "| Field | Items | Right | The live release | The baseline |" in page
    assert "| urgent | 100 | 100.0 | 75.0 | 0.0 |" in page.replace("\\", "")
    assert "&lt;b&gt;summary" in html
    assert "<b>summary" not in html
