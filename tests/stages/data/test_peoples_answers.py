"""Under `data.generate: answers`, nothing that a person has answered goes to the teacher."""

import json

import pytest

from tests.stages.data.said import MIXED, give
from tests.stages.generate.test_teacher_answers import replies
from tests.stages.generate.writing import Writing, echo, unanswered
from tests.teacher import endpoint
from tests.tiny import topic_rows
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.stages.data.eval_sets.items import Item
from xtrain_dagster.stages.data.parse import ParseRules, parse_record
from xtrain_dagster.stages.evaluate.suites import own_task

RULES = ParseRules("conversation", generate="answers", slices=("Topic",))
COLUMNS = {"data.columns": {"input": "query", "output": "intent"}}


@pytest.fixture
def writing(bench):
    with endpoint(echo) as server:
        yield Writing(bench, server)


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        ({"prompt": "hi", "label": "a"}, "invalid"),
        ({"prompt": "hi", "Label": 0}, "invalid"),
        ({"text": "hi", "category": "a"}, "invalid"),
        ({"input": "hi", "target": "a"}, "invalid"),
        ({"prompt": "hi", "reply": "a"}, "invalid"),
        ({"question": "hi", "answers": ["a"]}, "invalid"),
        ({"prompt": "hi", "completion": []}, "empty"),
        ({"prompt": "hi", "label": ""}, "unanswered"),
        ({"prompt": "hi", "label": "a", "output": ""}, "unanswered"),
        ({"prompt": "hi", "category": "a"}, "unanswered"),
        ({"text": "hi", "topic": "a"}, "unanswered"),
    ],
)
def test_a_column_that_may_be_the_answer_keeps_its_row_from_the_teacher(record, reason):
    assert [each.reason for each in parse_record(1, record, RULES)] == [reason]


def test_one_file_whose_answers_column_is_renamed_is_refused_before_anything_is_paid(writing):
    writing.put("1.csv", "query,intent,intent_id\none,1,7\n")
    writing.put("2.csv", "query,intent_name\ntwo,2\n")
    with pytest.raises(UsageError, match=r"2\.csv has no column intent, and has intent_name"):
        writing.build(COLUMNS)
    assert not writing.asked
    writing.put("2.csv", "query,intent_id,day\ntwo,8,Monday\n")
    writing.build(COLUMNS)
    assert writing.asked == ["two"]


def test_a_list_with_a_blank_column_withdraws_no_answer_and_a_withdrawal_is_told(writing):
    changes = {"data.id_column": "id"}
    writing.put("answered.csv", "id,prompt,completion\n1,one,yes\n")
    writing.put("tickets.csv", "id,prompt,completion\n1,one,\n2,two,\n")
    assert writing.chats(changes) == [("one", "yes", None), ("two", "re two", "scripted")]
    assert "withdrawn" not in writing.notices
    writing.put("tickets.csv", "id,prompt,completion\n1,one,\n2,two,no\n")
    writing.build(changes)
    assert "tickets.csv:2: it blanks the answer at answered.csv:2" in writing.notices


def test_the_notice_counts_the_rows_that_are_reserved(writing):
    rows = topic_rows(200)
    writing.put("rows.jsonl", [*rows[:45], *unanswered(rows[45:])])
    writing.server.script = lambda _: "fruit"
    changes = {"data.test_split": 0.1, "data.labels": "auto", "eval.suites": [{"name": "own"}]}
    dropped = writing.build(changes, "dataset_shards")["dataset_shards"].output.metrics["dropped"]
    assert f"The {dropped['reserved']} that it has are reserved" in writing.notices


def test_under_a_schema_a_teachers_answer_is_spelt_as_people_spell_theirs(writing):
    fields = {"a": {"type": "integer"}, "b": {"type": "string"}}
    schema = {"type": "object", "properties": fields, "required": ["a", "b"]}
    answer = json.dumps({"a": 1, "b": "x, y"})
    rows = [row | {"completion": answer} for row in topic_rows(14)]
    writing.put("rows.jsonl", [*rows[:12], *unanswered(rows[12:13])])
    writing.put("../test.jsonl", rows[13:])
    writing.server.script = lambda _: '{"b":"x, y","a":1}'
    changes = {"data.answer_schema": schema, "eval.suites": [{"name": "t", "path": "test.jsonl"}]}
    suites, _ = replies(writing.bench, writing.changes(changes))
    assert [item["text"] for item in suites["t"]["items"]] == [answer]
    assert writing.chats(changes)[-1][1:] == (answer, "scripted")


def test_a_loss_on_a_teachers_answers_is_called_agreement():
    items = [Item(task="own", id="1", prompt="hi", text="hi", teacher="big")]
    assert own_task("own", "suite", "loss", items).title == "own (agreement with big)"


def test_a_prompt_with_feedback_is_not_asked_and_feedback_is_no_example(bench):
    changes = MIXED | {"data.labels": ["yes", "no"]}
    give(bench, ("c1", "three", "no", "yes"))
    with endpoint(lambda body: "no") as server:
        writing = Writing(bench, server)
        writing.put("a.csv", "prompt,completion\none,yes\ntwo,no\nthree,\nfour,\n")
        writing.build(changes)
        assert writing.asked == ["four"]
        give(bench, *((f"d{n}", f"more {n}", "no", "yes") for n in range(9)))
        writing.build(changes)
        assert writing.asked == ["four"]
