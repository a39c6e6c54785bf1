import json

import pytest

from tests.tiny import shared_data, write_jsonl
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.stages.data.eval_sets.answers import final_answer
from xtrain_dagster.stages.data.eval_sets.items import Item, read_items
from xtrain_dagster.stages.evaluate.metrics import BUILT_IN, metric_of, tool_call
from xtrain_dagster.stages.evaluate.pins import pin_items

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "ship",
            "parameters": {"properties": {"zip": {"type": "string"}, "kg": {"type": "number"}}},
        },
    }
]


def item(reference="", calls=()):
    made = [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    reply = {"role": "assistant", "content": reference, "tool_calls": made}
    return Item(task="t", id="1", prompt="", text="", reference=reference, reply=reply, tools=TOOLS)


def hermes(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.mark.parametrize(
    ("metric", "reference", "answer", "mark"),
    [
        ("exact_match", "transfer", " transfer\n", 1),
        ("exact_match", "caf\u00e9", "cafe\u0301", 1),
        ("exact_match", "pay\xa0bill", "pay bill", 1),
        ("exact_match", "transfer", "Transfer", 0),
        ("exact_match", "transfer", "transfer money", 0),
        ("contains", "Paris", "It is paris.", 1),
        ("contains", "Paris", "It is Lyon.", 0),
        ("json_match", '{"a": 1, "b": [2]}', '{"b":[2.0],"a":1}', 1),
        ("json_match", '{"a": 1}', '```json\n{"a": 1}\n```', 1),
        ("json_match", '{"a": 1}', '{"a": true}', 0),
        ("json_match", '{"a": 1}', '{"a": "1"}', 0),
        ("json_match", '{"a": 1}', '{"a": 1', 0),
        ("json_match", "null", "no JSON", 0),
    ],
)
def test_an_answer_gets_its_mark(metric, reference, answer, mark):
    assert BUILT_IN[metric](answer, item(reference)) == mark


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("<think>Question: is it 3?</think>\n\n4\nQuestion: next", "4\n"),
        ("<think>It may be 4", ""),
        (" 4", " 4"),
    ],
)
def test_reasoning_is_stripped_before_stop_strings_apply(text, answer):
    assert final_answer(text, ["Question:"]) == answer


def test_calls_are_read_in_each_form_and_any_order():
    first, second = ("ship", {"zip": "10115", "kg": 2}), ("ship", {"zip": "1", "kg": 1})
    tagged = (
        "<tool_call>\n<function=ship>\n<parameter=zip>\n10115\n</parameter>\n"
        "<parameter=kg>\n2\n</parameter>\n</function>\n</tool_call>"
    )
    bare = json.dumps({"name": "ship", "parameters": first[1]})
    for answer in (hermes(*first), hermes("ship", json.dumps(first[1])), tagged, bare):
        assert tool_call(answer, item(calls=[first])) == 1
    assert tool_call(hermes(*second) + hermes(*first), item(calls=[first, second])) == 1
    assert tool_call(hermes(*first) * 2, item(calls=[first, second])) == 0


def test_where_no_call_is_wanted_even_a_broken_one_is_wrong():
    assert tool_call("Which parcel?", item("Which one?")) == 1
    assert tool_call(hermes("ship", {}), item("Which one?")) == 0
    assert tool_call('<tool_call>{"name": "sh', item("Which one?")) == 0


def test_right_wrong_and_missing_calls_on_real_rows(bench):
    path = shared_data("openai-format/stock_toolcall_validation.jsonl")
    suite = {"name": "stocks", "path": str(path), "metric": "tool_call"}
    bench.build("baseline_report", {"eval.suites": [suite], "eval.max_new_tokens": 2})
    (folder,) = (bench.folder / "home/store/eval_items").iterdir()
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    turns = [turn for row in rows for turn in row["messages"] if turn["role"] == "assistant"]
    assert len(turns) == 10
    for each, turn in zip(read_items(folder)["stocks"], turns, strict=True):
        calls = [call["function"] for call in turn.get("tool_calls", ())]
        if not calls:
            assert tool_call("Which company do you mean?", each) == 1
            assert tool_call(hermes("get_current_stock_price", {"symbol": "X"}), each) == 0
            continue
        (name, arguments), *more = ((c["name"], json.loads(c["arguments"])) for c in calls)
        rest = "".join(hermes(*call) for call in more)
        assert tool_call(hermes(name, dict(reversed(arguments.items()))) + rest, each) == 1
        assert tool_call(hermes("get_weather", arguments) + rest, each) == 0
        assert tool_call(hermes(name, arguments | {"symbol": "NONE"}) + rest, each) == 0
        assert tool_call(hermes(name, arguments) * 2 + rest, each) == 0
        assert tool_call("I cannot look that up.", each) == 0


def own_metric(bench, body):
    write_jsonl(bench.data.parent / "test.jsonl", [])
    (bench.data.parent / "marks.py").write_text(body)
    suite = {"name": "own", "path": "test.jsonl", "metric": "marks:mark"}
    return metric_of(pin_items(bench.invocation({"eval.suites": [suite]})).suites[0])


def test_a_function_beside_the_recipe_is_a_metric(bench):
    metric = own_metric(bench, "def mark(answer, reference): return len(answer) / len(reference)")
    assert metric("ab", item("abcd")) == 0.5


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("def other(): pass", "has no function mark"),
        ("import nothing_of_the_kind", "cannot be imported"),
        ("def mark(answer, reference): return 7", "gave 7"),
        ("def mark(answer, reference): pass", "gave None"),
        ("def mark(answer, reference): return 1 / 0", "ZeroDivisionError"),
    ],
)
def test_a_broken_metric_is_named_with_its_fault(bench, body, words):
    with pytest.raises(UsageError, match=f"marks:mark of suite own.*{words}"):
        own_metric(bench, body)("answer", item("reference"))
