"""Which of a teacher's items leave a release's test."""

import json

import pytest

from tests.product import built, run_here
from tests.stages.data_check.test_written import inputs_of, released
from tests.stages.generate.writing import Writing, topic_of, unanswered
from tests.teacher import Said, endpoint, prompt_of
from tests.tiny import TOPICS, topic_rows
from xtrain_dagster.releases.release import ACCEPTED
from xtrain_dagster.releases.verdict import REPORT
from xtrain_dagster.stages.data.eval_sets import test_set
from xtrain_dagster.stages.data.eval_sets.accepted import Accepted
from xtrain_dagster.stages.data.eval_sets.items import HELD_OUT, read_items
from xtrain_dagster.stages.data.eval_sets.outdated import Revisions, following, without_outdated
from xtrain_dagster.stages.data.row_table import RowTable
from xtrain_dagster.stages.evaluate.pages import trend
from xtrain_dagster.stages.evaluate.report import Report
from xtrain_dagster.stages.evaluate.suites import own_task

ROWS = topic_rows(200)
TESTED = {"data.test_split": 0.3, "eval.suites": [{"name": "held_out"}]}
MISTAKEN = ("hammer", "saw")
NOUNS = [*TOPICS["fruit"], "otter"]


def errs(body):
    return "fruit" if prompt_of(body).endswith(MISTAKEN) else topic_of(body)


def questions(body):
    noun, place = prompt_of(body).split()[2], "Oslo" if "Oslo" in prompt_of(body) else "Rome"
    asked = (f"Where is {noun} number {n} kept?" for n in range(6))
    return json.dumps({"pairs": [{"question": each, "answer": place} for each in asked]})


def swapped(rows):
    other = {"tool": "animal", "animal": "tool", "fruit": "fruit"}
    return [row | {"completion": other[row["completion"]]} for row in rows]


def document(writing, noun, place="Oslo"):
    return writing.put(f"{noun}.md", f"The {noun} of the house is kept in {place} all year.\n")


@pytest.fixture
def writing(bench):
    with endpoint(errs) as server:
        yield Writing(bench, server)


def release(writing, changes):
    """The items that it is accepted on, and a function for those that count with today's data."""
    trained = released(writing, changes).rows
    items = read_items(inputs_of(writing, changes).dataset_shards.path)[HELD_OUT]
    task = own_task("held_out", "suite", "exact_match", items)
    accepted = Accepted(tests=(test_set.TestSet(task=task, items=items, marking={}),))

    def counted(more=None):
        table = RowTable(writing.build(changes | (more or {}))["source_rows"].path)
        rest, notices = without_outdated(accepted, "release 1", trained, Revisions(table))
        assert following(accepted, rest) == rest, "the champion's test loses the same"
        return [*rest.tests[0].items], " ".join(notices)

    return items, counted


def test_a_teachers_items_give_way_to_corrections_and_not_to_a_bad_export_or_teacher(writing):
    writing.put("rows.jsonl", unanswered(ROWS))
    items, counted = release(writing, TESTED)
    right = [item for item in items if not item.prompt.endswith(MISTAKEN)]
    assert 0 < len(right) < len(items)

    writing.put("rows.jsonl", ROWS)
    assert counted()[0] == right
    few = [row for row in ROWS if row["prompt"].endswith(MISTAKEN)]
    writing.put("rows.jsonl", [*few, *unanswered(ROWS)])
    assert counted()[0] == right, "also where people's rows are too few to be the test"
    writing.put("rows.jsonl", [*ROWS[:130], *unanswered(ROWS)])
    answered = {row["prompt"] for row in ROWS[:130]}
    assert counted()[0] == [item for item in right if item.prompt in answered]

    one_label = [*swapped(row for row in ROWS if row["completion"] == "animal"), *unanswered(ROWS)]
    for rows, doubt in ((swapped(ROWS), "most of the test"), (one_label, "most rows of 'animal'")):
        writing.put("rows.jsonl", rows)
        rest, notices = counted()
        assert rest == items
        assert doubt in notices


@pytest.mark.slow
def test_a_question_goes_with_its_passage_unless_most_have_gone(writing):
    writing.server.script = questions
    paths = [document(writing, noun) for noun in NOUNS]
    changes = TESTED | {"data.generate": "questions", "data.questions_per_passage": 6}
    items, counted = release(writing, changes | {"data.test_split": 0.5})

    writing.server.script = lambda b: (
        Said(refusal="No.") if "apple" in prompt_of(b) else questions(b)
    )
    assert counted({"teacher.model": "next"}) == (items, "")
    paths[0].unlink()
    document(writing, "pear", "Rome")
    others = [item for item in items if item.prompt.split()[2] not in ("apple", "pear")]
    assert 0 < len(others) < len(items)
    assert counted()[0] == others
    for noun in NOUNS[2:5]:
        document(writing, noun, "Rome")
    rest, notices = counted()
    assert rest == items
    assert "--accept-test" in notices


@pytest.mark.slow
def test_a_bad_export_is_refused_and_peoples_corrections_go_live(writing):
    changes = TESTED | {
        "data.labels": [*TOPICS],
        "train.optimizer.lr": 0.005,
        "train.schedule.epochs": 14,
        "publish.enabled": False,
    }

    def night(rows):
        writing.put("rows.jsonl", rows)
        return run_here(writing.bench.recipe(writing.changes(changes)))

    assert night(unanswered(ROWS)).ok
    assert "held_out of release 1 (agreement with scripted)" in str(night(swapped(ROWS)).error)
    outcome = night(ROWS)
    assert "published_listing" in built(outcome)
    folder = outcome.stages["eval_report"].path
    kept = [item for test in Accepted.read(folder / ACCEPTED).tests for item in test.items]
    assert {item.label for item in kept if item.prompt.endswith(MISTAKEN)} == {"tool"}
    report = Report.read(folder / REPORT)
    assert report.trend[0].agreements == ("held_out",)
    assert not trend(report, report.tasks[0]), "release 1's score was agreement"
    assert not built(night(ROWS))


@pytest.mark.slow
def test_a_document_may_change_answers_that_recur(writing):
    writing.server.script = questions
    for noun in NOUNS:
        document(writing, noun, "Rome" if noun == "otter" else "Oslo")
    changes = {"data.generate": "questions", "data.questions_per_passage": 6}
    changes |= {"train.schedule.epochs": 1, "publish.enabled": False}
    recipe = writing.bench.recipe(writing.changes(changes))
    assert run_here(recipe).ok
    document(writing, "pear", "Rome")
    assert "published_listing" in built(run_here(recipe))
