import json
import random

import pytest

from tests.inference.schemas.test_held_schemas import can_write
from tests.stages.data.rig import Shards, assistant, parse, qa, refusal, row_of, user
from tests.tiny import topic_rows, write_jsonl
from xtrain_dagster.inference.schemas.held import held_schema, schema_text
from xtrain_dagster.inference.schemas.writing import AnswerWriter
from xtrain_dagster.stages.data.schema_rows import SchemaRows

SCHEMA = {
    "properties": {
        "note": {"type": ["string", "null"]},
        "topic": {"type": "string"},
        "count": {"type": "integer"},
        "price": {"type": "number"},
        "lines": {"items": {"$ref": "#"}},
    },
    "required": ["topic"],
}
HELD = held_schema(SCHEMA)
RULES = {"schema": SchemaRows(schema_text(HELD), strict=True)}
NAMED = {"data.answer_schema": "answer.json"}


def trained_as(answer):
    return row_of(qa("a", answer), **RULES).messages[-1]["content"]


@pytest.mark.parametrize(
    "answer",
    [
        '{"topic":"é \\"x\\", y:\\n","price":1.50}',
        '{ "topic": "a", "note": null }',
        '{\n    "topic": "a",\n    "lines": [{"topic": "b"}]\n}',
        '<think>Why?</think>\n\n{"topic": "a"}',
        '{"topic": "</think> b"}',
    ],
)
def test_an_answer_that_the_engines_can_write_stays_as_it_is(answer):
    assert trained_as(answer) == answer


@pytest.mark.parametrize(
    ("given", "trained"),
    [
        ('{"count":2.0,"note":"n","topic":"a"}', '{"topic":"a","note":"n","count":2}'),
        ({"price": 1e-05, "topic": "a"}, '{"topic": "a", "price": 1e-5}'),
        ('```json\n{"topic": "\\u00e9\\/\\ud83d\\ude00"}\n```', '{"topic": "é/😀"}'),
        ('{\r\n  "topic" : "a",\r\n  "lines": []\r\n}', '{\n  "topic": "a",\n  "lines": []\n}'),
        (
            '{"topic":"a","lines":[{"count":1,"topic":"b"}]}',
            '{"topic":"a","lines":[{"topic":"b","count":1}]}',
        ),
        (
            '{"topic":"a","price":0.30000000000000004}',
            '{"topic":"a","price":3.0000000000000004e-1}',
        ),
        (
            '<think>Why?</think>\n{"count": 1, "topic": "a"}',
            '<think>Why?</think>\n{"topic": "a", "count": 1}',
        ),
    ],
)
def test_any_other_keeps_its_values_and_is_written_anew(given, trained):
    assert trained_as(given) == trained


def test_whatever_its_layout_a_respelt_answer_can_be_written_and_has_its_value():
    rng, writer = random.Random(0), AnswerWriter(HELD)

    def value(depth):
        fields = {
            "note": rng.choice([None, "", '"\\/\n\x00\x7f\u2028', "日本😀"]),
            "count": rng.randint(-(10**9), 10**9),
            "price": rng.uniform(-1, 1) * 10 ** rng.randint(-20, 20),
            "lines": [value(depth - 1) for _ in range(rng.randrange(3) if depth else 0)],
        }
        pairs = [*rng.sample([*fields.items()], rng.randrange(5)), ("topic", "a")]
        return dict(rng.sample(pairs, len(pairs)))

    for _ in range(60):
        given, indent = value(3), rng.choice([None, None, 0, 2, 8, "\t"])
        text = writer.held(json.dumps(given, indent=indent, ensure_ascii=rng.random() < 0.5))
        assert json.loads(text) == given
        assert can_write(HELD, text), text
        assert writer.allows(text)


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ('Here: {"topic": "a"}', "is not JSON"),
        ('{"topic": "a", "price": NaN}', "JSON has no NaN"),
        ('{"topic": "a", "topic": "b"}', "a key twice"),
        ('{"count": 1}', "at $ ('topic' is a required property)"),
        ('{"topic": "a", "lines": [{"topic": 7}]}', 'at $.lines[0].topic (type: "string")'),
        ('{"topic": "a", "other": 1}', "does not list the key 'other'"),
        ('{"topic": "a", "count": 12345678901234567}', "more digits"),
    ],
)
def test_a_row_whose_answer_breaks_the_schema_is_invalid(answer, cause):
    (parsed,) = parse(qa("a", answer), **RULES)
    assert parsed.reason == "invalid"
    assert cause in parsed.detail


def test_only_what_is_learnt_as_right_has_to_fit():
    turns = [user("a"), assistant("Hello", weight=0), user("b"), assistant('{"topic": "a"}')]
    assert row_of({"messages": turns}, **RULES).messages[1]["content"] == "Hello"
    pair = {"prompt": "a", "chosen": '{"count": 1, "topic": "a"}', "rejected": "No."}
    row = row_of(pair, "preference", **RULES)
    assert [row.chosen[0]["content"], row.rejected[0]["content"]] == [
        '{"topic": "a", "count": 1}',
        "No.",
    ]
    (swapped,) = parse(pair | {"chosen": "No.", "rejected": "{}"}, "preference", **RULES)
    assert swapped.reason == "invalid"


def write_schema(bench, *names, **more):
    schema = {"properties": {name: {"type": "string"} for name in names}, **more}
    (bench.data.parent / "answer.json").write_text(json.dumps(schema, indent="\t"))


def test_a_changed_schema_reruns_only_what_it_changes(bench):
    rows = [qa(r["prompt"], {"a": r["completion"], "b": "x"}) for r in topic_rows(30)]
    write_jsonl(bench.data / "rows.jsonl", [*rows, qa("odd", "Hello")])
    write_jsonl(bench.data.parent / "chat.jsonl", [qa("Hi", "Hello there")])
    changes = NAMED | {"data.mix": [{"path": "chat.jsonl", "weight": "all"}]}

    def statuses():
        shards = Shards(bench, changes)
        return shards, [shards.status(stage) for stage in ("source_rows", "dataset_shards")]

    write_schema(bench, "a", "b")
    first, _ = statuses()
    assert "rows.jsonl:31: by data.answer_schema, its answer is not JSON" in first.notices
    assert ("Hi", "Hello there") in first.said
    assert "keep their answer's values" not in first.notices
    write_schema(bench, "a", "b", description="A topic.")
    assert statuses()[1] == ["reused", "reused"]
    write_schema(bench, "a", "b", "c")
    assert statuses()[1] == ["built", "reused"]
    write_schema(bench, "b", "a")
    reordered, built = statuses()
    assert built == ["built", "built"]
    assert "30 rows keep their answer's values" in reordered.notices
    assert "left out" not in reordered.notices
    assert sum(answer.startswith('{"b": "x", "a"') for _, answer in reordered.said) == 30
    write_schema(bench, "a")
    assert "rows.jsonl:1: by data.answer_schema" in refusal(bench, changes)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (NAMED, "cannot read"),
        ({"data.answer_schema": ["team"]}, "give a file, or the schema's keywords"),
        ({"data.answer_schema": {"team": "string"}}, "put a field under properties"),
        ({"data.answer_schema": {"type": ["string", None]}}, '"null" needs its quotes'),
        ({"data.answer_schema": "http://127.0.0.1:9/a.json"}, "nothing is fetched"),
        ({"data.answer_schema": {"type": "number", "minimum": 0}}, "at #/minimum: "),
        ({"data.answer_schema": {"type": "object"}, "data.labels": "auto"}, "and not both"),
    ],
)
def test_a_schema_that_cannot_hold_is_refused_before_any_row_is_read(bench, changes, cause):
    assert cause in refusal(bench, changes)
    assert not (bench.folder / "home/store/cache/parsed").exists()


def test_reasoning_that_the_template_has_no_place_for_stops_the_run_before_training(bench):
    rows = [qa(row["prompt"], "<think>Hm.</think>{}") for row in topic_rows(20)]
    write_jsonl(bench.data / "rows.jsonl", rows)
    said = refusal(bench, {"data.answer_schema": {"type": "object"}}, "eval_report")
    assert said.startswith("rows.jsonl:1: it reasons before its answer")
    assert not (bench.folder / "home/store/checkpoint").exists()
