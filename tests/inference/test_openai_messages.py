import pytest

from xtrain_dagster.inference.openai_messages import (
    BadRequestError,
    messages_of_input,
    scored_messages,
    scored_tools,
)


def test_the_items_of_one_response_become_one_turn():
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "weigh it"}]},
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "So."}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
        {"type": "function_call", "call_id": "c", "name": "weigh", "arguments": '{"a": 1}'},
        {"type": "function_call_output", "call_id": "c", "output": "heavy"},
    ]
    call = {"id": "c", "type": "function", "function": {"name": "weigh", "arguments": {"a": 1}}}
    assert scored_messages(messages_of_input({"input": items, "instructions": "Be brief."})) == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "weigh it"},
        {"role": "assistant", "reasoning_content": "So.", "content": "Wait.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "heavy"},
    ]


def test_a_flat_tool_is_nested():
    flat = {"type": "function", "name": "weigh"}
    assert scored_tools([flat]) == [{"type": "function", "function": {"name": "weigh"}}]


@pytest.mark.parametrize(
    ("turn", "words"),
    [
        ("hello", "the form of OpenAI's API"),
        ({"role": "user", "content": 7}, "the form of OpenAI's API"),
        ({"role": "robot", "content": "a"}, "role must be one of"),
        ({"role": "user", "content": "\ud800"}, "not valid Unicode"),
        ({"role": "user", "content": [{"type": "image_url"}]}, "text only, not image_url"),
        ({"role": "assistant", "tool_calls": [{"function": {"arguments": "{"}}]}, "not JSON"),
    ],
)
def test_a_turn_that_cannot_be_read_is_refused(turn, words):
    with pytest.raises(BadRequestError, match=words):
        scored_messages([turn])
