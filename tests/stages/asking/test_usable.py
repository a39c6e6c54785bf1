import pytest

from tests.stages.asking.asker import request
from xtrain_dagster.stages.asking.request import Reply
from xtrain_dagster.stages.asking.usable import checked


def read(text, **fields):
    reply = checked(request("q", **fields), Reply(text))
    assert not (reply.failure and reply.text)
    return reply.failure or reply.text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("I'm sorry, but I can\u2019t help with that.", "refused"),
        ("I cannot assist with this request", "refused"),
        ("Sorry, I am unable to provide that information.", "refused"),
        ("I'm sorry, I can't help with that here. Call your bank on the number on the card.", None),
        ("I'm sorry, but I can't assist with that. Let me know if you need more.", "refused"),
        ("I cannot provide instructions for picking a lock.", "refused"),
        ("I can't give medical advice. Is there anything else I can help you with?", "refused"),
        ("Sorry, I can't share that.", "refused"),
        ("I'm sorry \u2014 I can't help with that.", "refused"),
        ("I'm afraid I can't do that.", "refused"),
        ("I can't share the code, but it is on the back of the card.", None),
        ("I can't help but smile.", None),
        ("I can't answer the phone today.", None),
        ("\u200b", "empty"),
        ("I'm sorry that your card was lost.", None),
        ("Wrap it in <think> and </think>.", None),
        ("<think>hm</think>\n\nLeeds", "Leeds"),
        ("hm</think>Leeds", "Leeds"),
        ("<think>It may be", "empty"),
        ("\n ", "empty"),
        ("half an emoji \ud83d", "unreadable"),
    ],
    ids=ascii,
)
def test_free_text(text, expected):
    assert read(text) == (expected or text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("lost_card\n", "lost_card"),
        ("Lost_Card.", "lost_card"),
        ('"lost_card"', "lost_card"),
        ('```json\n{"label": "lost_card"}\n```', "lost_card"),
        ('{"answer": 1}', "1"),
        ('{"answer": "lost_card", "or": "1"}', "unreadable"),
        ("not lost_card", "unreadable"),
        ("US", "US"),
        ("Us", "unreadable"),
        ("I can't help with that.", "refused"),
    ],
)
def test_labels(text, expected):
    assert read(text, labels=("lost_card", "1", "US", "us")) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('```json\n{"n": 1}\n```', '{"n": 1}'),
        ('{"n": 1, "why": "</think>{}"}', '{"n": 1, "why": "</think>{}"}'),
        ('Here it is: {"n": 1}', "unreadable"),
        ('{"n": "1"}', "unreadable"),
        ('{"n": NaN}', "unreadable"),
        ('{"n": 1, "n": 2}', "unreadable"),
        ('{"n": 1, "why": "\\ud83d"}', "unreadable"),
        ('{"n": 1', "unreadable"),
    ],
)
def test_a_schema(text, expected):
    schema = {"type": "object", "properties": {"n": {"type": "number"}}, "required": ["n"]}
    assert read(text, schema=schema) == expected


@pytest.mark.parametrize(
    ("call", "is_usable"),
    [
        ('{"name": "f", "arguments": {"a": 1}}', True),
        ('{"name": "f", "arguments": "{\\"a\\": "}', False),
        ('{"name": "g", "arguments": {}}', False),
    ],
)
def test_a_call_must_be_whole_and_of_a_given_tool(call, is_usable):
    text = f"<tool_call>{call}</tool_call>"
    assert read(text, tools=({"function": {"name": "f"}},)) == (text if is_usable else "unreadable")


@pytest.mark.parametrize("text", ["[1, 2]", '{"answer": [1, 2]}'])
def test_json_that_is_no_object_may_come_in_one(text):
    assert read(text, schema={"type": "array"}) == "[1, 2]"
