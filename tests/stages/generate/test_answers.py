import json

import pytest

from tests.stages.generate.writing import Writing, echo, topic_of, unanswered
from tests.teacher import Said, endpoint, prompt_of
from tests.tiny import topic_rows
from xtrain_dagster.base.errors import StageError, UsageError, XtrainError
from xtrain_dagster.core.stage import Silence
from xtrain_dagster.inference.answering import Answering
from xtrain_dagster.pipeline.run import Run
from xtrain_dagster.stages.data.eval_sets.items import HELD_OUT, read_items
from xtrain_dagster.stages.data.parse import ParseRules, parse_record
from xtrain_dagster.stages.data.shards import read_split
from xtrain_dagster.stages.generate.answers import AnswerWriting
from xtrain_dagster.stages.generate.build import estimate, read_files, shares
from xtrain_dagster.stages.generate.stages import WRITTEN_ROWS

T = "scripted"
USER, REPLY = {"role": "user", "content": "hi"}, {"role": "assistant", "content": "ho"}
TESTED = {"data.test_split": 0.2, "eval.suites": [{"name": "own", "metric": "exact_match"}]}
RULES = ParseRules("conversation", generate="answers")


@pytest.fixture
def writing(bench):
    with endpoint(echo) as server:
        yield Writing(bench, server)


@pytest.mark.parametrize(
    ("lacking", "answer"),
    [
        ({"prompt": "hi"}, {"completion": "ho"}),
        ({"prompt": "hi", "completion": None}, {"completion": "ho"}),
        ({"prompt": "hi", "completion": float("nan")}, {"completion": "ho"}),
        ({"question": "hi", "answer": " \n"}, {"answer": "ho"}),
        ({"question": "hi", "answer": "NULL"}, {"answer": "ho"}),
        ({"instruction": "hi", "input": "you", "system": "be brief"}, {"output": "ho"}),
        ({"query": "hi", "context": "you"}, {"response": "ho"}),
        ({"input_text": " hi "}, {"output_text": "ho"}),
        ({"messages": [USER]}, {"messages": [USER, REPLY]}),
        ({"messages": [USER, REPLY | {"content": ""}]}, {"messages": [USER, REPLY]}),
        ({"messages": [USER, REPLY, USER]}, {"messages": [USER, REPLY, USER, REPLY]}),
        ({"contents": [{"parts": [{"text": "hi"}]}]}, {"completion": "ho"}),
        ({"custom_id": "1", "body": {"messages": [USER]}}, {"completion": "ho"}),
    ],
)
def test_a_prompt_waits_as_it_is_read_beside_an_answer(lacking, answer):
    (waiting,), (answered,) = (parse_record(1, r, RULES) for r in (lacking, lacking | answer))
    if "body" in lacking:
        (answered,) = parse_record(1, {"messages": [USER, REPLY]}, RULES)
    assert waiting.reason == "unanswered"
    assert (*waiting.as_row().messages, REPLY) == answered.as_row().messages
    assert waiting.prompt == answered.prompt


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "hi", "completion": 0},
        {"prompt": "hi", "completion": False},
        {"prompt": "hi", "completion": {}},
        {"prompt": "hi", "completion": "None"},
        {"messages": [USER, REPLY], "output": ""},
        {"messages": [USER, REPLY | {"weight": 0}]},
        {"messages": [USER, REPLY, USER | {"content": ""}]},
        {"prompt": "hi", "chosen": "a", "rejected": "b"},
        {"text": "hi", "label": "greeting"},
        {"messages": [{"role": "narrator", "content": "hi"}]},
        {"colour": "red"},
        "{broken",
    ],
)
def test_an_answered_or_an_invalid_record_is_read_as_without_a_teacher(record):
    assert parse_record(1, record, RULES) == parse_record(1, record, ParseRules("conversation"))


def test_rows_without_an_answer_get_one_in_their_place_and_are_paid_for_once(writing):
    writing.put("a.csv", "query,intent\none,1\ntwo,\nthree,3\ntwo,\n")
    writing.put("b.csv", "query\nfour, five; six\n")
    writing.put("c.txt", "seven\neight\n")
    writing.put("README.txt", "About these files.\n")
    changes = {"data.columns": {"input": "query", "output": "intent"}}
    invocation = writing.bench.invocation(writing.changes(changes))
    assert estimate(invocation, WRITTEN_ROWS.pin(invocation)).requests == 4
    assert writing.chats(changes) == [
        ("one", "1", None),
        ("two", "re two", T),
        ("three", "3", None),
        ("two", "re two", T),
        *((each, f"re {each}", T) for each in ("four, five; six", "seven", "eight")),
    ]
    assert writing.asked == ["eight", "four, five; six", "seven", "two"]
    writing.put("d.json", '["nine", "seven"]')
    metrics = writing.build(changes)["written_rows"].output.metrics
    assert (metrics["written"], metrics["requests"], metrics["stored"]) == (5, 1, 4)
    assert len(writing.asked) == 5


def test_with_nothing_waiting_nothing_is_asked_and_the_rows_are_the_same(writing):
    plain = writing.bench.build("source_rows")["source_rows"].output.identity
    assert writing.build()["source_rows"].output.identity == plain
    assert not writing.asked


@pytest.mark.parametrize(
    "row", [{"prompt": "a"}, {"prompt": "a", "output": ""}, {"messages": [USER]}]
)
def test_prompts_without_a_teacher_are_pointed_to_one(writing, row):
    writing.put("rows.jsonl", [row])
    with pytest.raises(UsageError, match=r"set data\.generate: answers"):
        writing.bench.build("dataset_shards")


@pytest.mark.parametrize(
    ("content", "columns", "message"),
    [
        ("query,intent\none,1\n", {"input": "query", "output": "intnet"}, "no column intnet"),
        ("prompt,sys\none,a\n", {"system": "role"}, "no column role"),
        ("prompt,completion\none,\ntwo,,,x\n", {}, "1 of 2 rows are invalid"),
    ],
)
def test_a_bad_source_is_refused_before_anything_is_paid(writing, content, columns, message):
    writing.put("rows.csv", content)
    with pytest.raises(UsageError, match=message):
        writing.build({"data.columns": columns})
    assert not writing.asked


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        ("\ufeffid;Query\r\n1;one, two\r\n2;three\r\n", {"input": "query", "output": "intent"}),
        ("one, two\nthree\n", {"input": "0"}),
        ('text\n"one, two"\n\nthree\n', {}),
    ],
)
def test_a_table_may_have_no_column_for_answers(writing, content, columns):
    writing.put("rows.csv", content)
    writing.build({"data.columns": columns})
    assert writing.asked == ["one, two", "three"]


def test_a_cap_refuses_before_the_first_request(writing):
    writing.put("rows.jsonl", unanswered(topic_rows(5)))
    with pytest.raises(XtrainError, match="max_requests"):
        writing.build({"teacher.max_requests": 4})
    assert not writing.asked


def test_versions_and_peoples_answers_decide_what_is_asked(writing):
    writing.put("1.csv", "id,prompt,completion\n1,later,\n2,blanked,yes\n3,old,\n4,listed,yes\n")
    writing.put("2.csv", "id,prompt,completion\n1,later,now\n2,blanked,\n3,new,\n5,Later,\n")
    writing.put("3.csv", "id,prompt,system\n4,listed,\n6,listed,be brief\n")
    built = writing.build({"data.id_column": "id"}, "source_rows")
    assert writing.asked == ["listed", "new"]
    records = writing.records({"data.id_column": "id"})
    assert [each["reason"] for each in records] == [
        *("superseded", None, "superseded", None),
        *(None, "empty", None, "superseded"),
        *("superseded", None),
    ]
    assert records[8]["key"] is None, "or it would withdraw the person's row"
    assert records[5]["key"] == records[1]["key"]
    assert all(each["row"] is None for each in records if each["reason"])
    assert built["source_rows"].output.metrics["rows_kept"] == 5


def test_the_sample_is_taken_before_paying_and_mixed_sources_are_not_asked(writing):
    writing.put("rows.jsonl", unanswered(topic_rows(30)))
    writing.put("../mixed.jsonl", [*topic_rows(20, seed=1), {"prompt": "mixed"}])
    writing.put("../held.jsonl", [{"prompt": "held"}])
    more = {"data.mix": [{"path": "mixed.jsonl"}], "data.eval_path": "held.jsonl"}
    writing.build({"data.max_samples": 5, **more})
    assert len(writing.asked) == 6
    assert "held" in writing.asked


def test_a_transform_makes_the_prompt_and_finds_an_absent_answer_blank(writing):
    code = "def shape(row):\n    return {'prompt': 'Q ' + row['q'], 'output': row['answer']}\n"
    writing.put("../shaping.py", code)
    writing.put("rows.jsonl", [{"q": "one"}, {"q": "two", "answer": "2"}])
    chats = writing.chats({"data.transform": "shaping:shape"})
    assert chats == [("Q one", "re Q one", T), ("Q two", "2", None)]


def test_a_call_of_a_tool_becomes_the_rows_call(writing):
    writing.server.script = lambda _: '<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>'
    tool = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
    writing.put("rows.jsonl", [{"messages": [USER], "tools": [tool]}])
    (record,) = writing.records()
    call = {"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
    turns = [USER, {"role": "assistant", "content": "", "tool_calls": [call]}]
    assert record["id"] == parse_record(1, {"messages": turns, "tools": [tool]}, RULES)[0].id


def test_a_failed_reply_drops_its_row_and_too_many_stop_the_run(writing):
    rows = unanswered(topic_rows(10))
    writing.put("rows.jsonl", rows)
    cut = {rows[0]["prompt"], "one", "two", "three"}
    writing.server.script = lambda b: Said("x", "length") if prompt_of(b) in cut else echo(b)
    first = writing.records()[0]
    assert (first["reason"], first["row"]) == ("unwritten", None)
    assert "1 because the teacher's reply was cut off" in writing.notices
    writing.put("more.txt", "one\ntwo\nthree\n")
    with pytest.raises(StageError, match=r"(?s)3 because .* cut off.*Raise teacher\.max_tokens"):
        writing.build()


def test_a_teacher_that_gives_every_prompt_the_same_text_stops_the_run(writing):
    writing.put("rows.jsonl", unanswered(topic_rows(20)))
    writing.server.script = lambda _: "The service is busy."
    with pytest.raises(StageError, match="gave 20 prompts in a row the same answer"):
        writing.build()


def test_under_a_schema_the_teacher_is_told_it_and_its_answer_is_spelt_as_any_rows(writing):
    fields = {"a": {"type": "integer", "description": "How many"}, "b": {"type": "string"}}
    schema = {"type": "object", "properties": fields, "required": ["a", "b"]}
    writing.server.script = lambda _: '{"b": "x", "a": 1}'
    writing.put("rows.jsonl", [{"prompt": "one"}])
    ((_, answer, _),) = writing.chats({"data.answer_schema": schema})
    assert [*json.loads(answer)] == ["a", "b"]
    assert "How many" in writing.server.requests[0]["messages"][0]["content"]


def test_the_teacher_is_shown_each_label_by_rows_that_are_not_held_out(writing):
    rows = topic_rows(70)
    writing.server.script = topic_of
    writing.put("people.jsonl", rows[:40])
    writing.put("prompts.jsonl", unanswered(rows[40:]))
    writing.put("../suite.jsonl", rows[:20])
    suites = [*TESTED["eval.suites"], {"name": "s", "path": "suite.jsonl", "metric": "exact_match"}]
    changes = TESTED | {"data.labels": "auto", "data.eval_split": 0.2, "eval.suites": suites}
    shards = writing.build(changes, "dataset_shards")["dataset_shards"].path
    system, *examples, _ = writing.server.requests[0]["messages"]
    assert system["content"].endswith("\nanimal\nfruit\ntool")
    assert sorted(turn["content"] for turn in examples[1::2]) == ["animal", "fruit", "tool"]
    trained = [row.messages for row in read_split(shards, "train")]
    assert all(pair in trained for pair in zip(examples[::2], examples[1::2], strict=True))
    assert {len(turns) for turns in trained} == {2}


def planned(writing, changes=None, force=()):
    invocation = writing.bench.invocation(writing.changes(changes))
    (share,) = shares(Run(invocation, ["written_rows"], force))
    return share


def test_other_examples_repeat_no_request_but_the_first_of_all_do(writing):
    rows = topic_rows(40)
    writing.server.script = topic_of
    others = [row for row in rows[5:] if row["completion"] != "tool"]
    writing.put("prompts.jsonl", unanswered(rows[:5]))
    changes = {"data.labels": ["animal", "fruit", "tool"]}
    writing.build(changes)
    writing.put("people.jsonl", others[:10])
    assert planned(writing, changes).note.startswith("5 prompts are asked again")
    for people in (others[:10], rows[5:], others[:1], unanswered(rows[:1])):
        writing.put("people.jsonl", people)
        writing.build(changes)
        assert len(writing.asked) == 10
        assert ("shown no example" in writing.notices) == (people != rows[5:])
    writing.put("people.jsonl", rows[5:])
    writing.build(changes | {"teacher.examples": 2})
    assert (len(writing.asked), len(writing.server.requests[-1]["messages"])) == (15, 14)


def test_a_respelt_or_mistyped_label_repeats_no_request_and_a_new_one_does(writing):
    def night(*labels):
        rows = [{"prompt": f"row {n}", "completion": label} for n, label in enumerate(labels)]
        writing.put("people.jsonl", rows)
        chats = writing.chats({"data.labels": "auto"})
        return {answer for _, answer, teacher in chats if teacher}, len(writing.asked)

    writing.server.script = lambda _: "billing"
    writing.put("prompts.txt", "one\ntwo\n")
    assert night("Billing", "fee") == ({"Billing"}, 2)
    assert night("Billing", "fee", "billing", "billing") == ({"billing"}, 2)
    assert "'Billing' for 'billing'" in writing.notices
    assert night("billing", "fee", "biling") == ({"billing"}, 2)
    assert "2 replies were stored before 'biling' became a label" in writing.notices
    assert night("billing", "fee", "loan", "loan", "loan") == ({"billing"}, 4)
    assert "2 prompts are asked again" in writing.notices


def test_a_teacher_that_goes_bad_later_is_noticed_and_its_junk_is_asked_again(writing):
    writing.put("rows.txt", "".join(f"p{n}\n" for n in range(0, 50, 2)))
    writing.build()
    writing.put("rows.txt", "".join(f"p{n}\n" for n in range(50)))
    writing.server.script = lambda _: "You have exceeded your quota."
    with pytest.raises(StageError, match="gave 25 prompts in a row the same answer"):
        writing.build()
    writing.server.script = echo
    assert [planned(writing, force=f).spending.requests for f in ([], ["written_rows"])] == [0, 25]
    writing.bench.build("written_rows", writing.changes(), force=["written_rows"])
    assert writing.chats() == [(f"p{n}", f"re p{n}", T) for n in range(50)]
    assert len(writing.asked) == 75


@pytest.mark.parametrize("answer", ["yes", "I would rather not say"])
def test_a_sorted_file_may_repeat_a_short_answer_or_one_that_people_gave(writing, answer):
    people = [{"prompt": "mine", "completion": "I would rather not say"}]
    writing.put("rows.jsonl", [*people, *({"prompt": f"{n}"} for n in range(22))])
    writing.server.script = lambda body: answer if int(prompt_of(body)) < 20 else "no"
    assert len(writing.chats()) == 23


def test_a_run_that_has_failed_too_often_asks_nothing_more_until_it_is_changed(writing):
    writing.put("rows.txt", "".join(f"p{n}\n" for n in range(40)))
    writing.server.script = lambda _: Said(refusal="No.")
    changes = {"teacher.concurrency": 1}
    asked = []
    for _ in range(2):
        with pytest.raises(StageError, match="5 of the first 5"):
            writing.build(changes)
        asked.append(len(writing.asked))
    assert asked[0] == asked[1]


def test_failures_are_a_share_of_all_rows_whoever_answers_them(writing):
    rows = [{"prompt": f"p{n}", "completion": f"a{n}"} for n in range(100)]
    writing.put("rows.jsonl", [*unanswered(rows[:3]), *rows[3:]])
    writing.server.script = lambda _: Said(refusal="No.")
    assert len(writing.chats()) == 97
    writing.put("more.txt", "".join(f"q{n}\n" for n in range(30)))
    with pytest.raises(StageError, match="20 of the first 20"):
        writing.build({"data.max_invalid_fraction": 0.5})


def test_a_release_that_knows_the_labels_is_asked_as_it_was_scored(writing, tiny_model):
    run = writing.bench.invocation(
        writing.changes({"data.labels": "auto", "teacher": str(tiny_model)})
    )
    pins = WRITTEN_ROWS.pin(run)
    for known, turns in ((("animal", "fruit", "tool"), 1), (("animal", "fruit"), 8)):
        local = pins.teacher.local.model_copy(update={"answering": Answering(labels=known)})
        taught = pins.model_copy(
            update={"teacher": pins.teacher.model_copy(update={"local": local})}
        )
        writer = AnswerWriting(run, taught, read_files(run, pins, Silence()))
        assert len(writer.request([USER], (), ()).turns) == turns


def test_the_gates_validation_items_have_one_author(writing):
    rows = topic_rows(60)
    writing.put("rows.jsonl", [*rows[:15], *unanswered(rows[15:])])
    shards = writing.build({"data.eval_split": 0.5}, "dataset_shards")["dataset_shards"].path
    (items,) = read_items(shards).values()
    assert {item.teacher for item in items} == {T}


def test_a_list_of_prompts_does_not_bring_back_a_withdrawn_record(writing):
    writing.put("1.csv", "id,prompt,completion\n1,gone,yes\n1,gone,\n")
    writing.put("2.csv", "id,prompt\n1,gone\n")
    writing.build({"data.id_column": "id"})
    assert not writing.asked


def test_labels_cannot_be_found_in_rows_that_have_none(writing):
    writing.put("rows.jsonl", unanswered(topic_rows(3)))
    with pytest.raises(UsageError, match="List the labels"):
        writing.build({"data.labels": "auto"})


def test_the_test_is_peoples_once_they_are_enough_and_was_never_trained_on(writing):
    rows, trained, teachers = topic_rows(200), set(), []
    writing.server.script = topic_of
    for answered in (30, 150, 200):
        writing.put("rows.jsonl", [*rows[:answered], *unanswered(rows[answered:])])
        shards = writing.build(TESTED, "dataset_shards")["dataset_shards"].path
        items = read_items(shards)[HELD_OUT]
        trained |= {row.messages[0]["content"] for row in read_split(shards, "train")}
        assert trained.isdisjoint(item.prompt for item in items)
        teachers.append({item.teacher for item in items})
        assert ("agreement with the teacher" in writing.notices) == (answered == 30)
    assert teachers == [{T}, {None}, {None}]


def test_a_persons_row_wins_over_a_written_near_duplicate(writing):
    text = "please tell me what the balance of my savings account was on the first of last month"
    writing.server.script = lambda _: "balance"
    answered = {"prompt": f"{text}?", "completion": "balance"}
    writing.put("rows.jsonl", [{"prompt": text}, answered, *topic_rows(10)])
    built = writing.build({"data.dedupe.minhash": True}, "dataset_shards")
    prompts = {
        row.messages[0]["content"] for row in read_split(built["dataset_shards"].path, "train")
    }
    assert prompts & {text, f"{text}?"} == {f"{text}?"}


def test_an_excluded_written_row_is_not_asked_of_the_next_teacher(writing):
    writing.put("rows.txt", "one\ntwo\n")
    writing.put("../out.txt", writing.records()[0]["id"])
    writing.server.requests.clear()
    changes = {"data.exclude": "out.txt", "teacher.model": "next"}
    assert writing.chats(changes) == [("two", "re two", "next")]
    assert writing.asked == ["two"]
    assert "match no row" not in writing.notices


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train.method": {"kind": "dpo"}}, "which dpo does not train on"),
        ({"train.method": {"kind": "cpt"}}, "which cpt does not train on"),
        ({"teacher.examples": 2}, "shown for each label"),
        ({"data.questions_per_passage": 2}, "needs data.generate: questions"),
        ({"data.labels": ["a", "null"]}, "reads as a missing answer"),
        ({"data.generate": "questions", "data.labels": "auto"}, "labels does not apply"),
    ],
)
def test_a_field_that_would_do_nothing_is_refused(writing, changes, message):
    with pytest.raises(UsageError, match=message):
        writing.build(changes)
