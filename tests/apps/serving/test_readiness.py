import json

import pytest

from xtrain_dagster.apps.serving.readiness import agrees, probe_request
from xtrain_dagster.inference.probes import Probe

PRICE = {"name": "price", "arguments": {"symbol": "AMD"}}
WRITTEN = f"<tool_call>\n{json.dumps(PRICE)}\n</tool_call>"
WITH_TOOLS = Probe(
    messages=(
        {"role": "user", "content": "AMD?"},
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"type": "function", "function": PRICE}],
        },
        {"role": "tool", "content": "200"},
    ),
    tools=({"type": "function", "function": {"name": "price", "parameters": {"type": "object"}}},),
    max_new_tokens=24,
    answer="",
)


def calling(name, **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"content": None, "tool_calls": [{"function": function}]}


@pytest.mark.parametrize(
    ("evaluated", "reply", "expected"),
    [
        ("fruit", {"content": " fruit\n"}, True),
        ("fruit", {"content": "fruit fruit"}, False),
        ("fruit", {"content": None}, False),
        ("word " * 10 + "this way", {"content": "word " * 10 + "that way"}, True),
        ("<think>\nLet me", {"content": None, "reasoning": "Let me"}, True),
        ("<think>\nLet me", {"content": None, "reasoning_content": "First, I"}, False),
        ("<think>So</think>4", {"content": "4", "reasoning_content": "So"}, True),
        ("<think>So</think>4", {"content": "<think>So</think>4"}, True),
        (WRITTEN, calling("price", symbol="AMD"), True),
        (WRITTEN, calling("price", symbol="IBM"), False),
        (WRITTEN, {"content": WRITTEN}, True),
        (WRITTEN, {"content": ""}, False),
        (WRITTEN[:30], {"content": ""}, True),
        (WRITTEN[:30], {"content": "I cannot look that up."}, False),
        ("Which company?", calling("price", symbol="AMD"), False),
    ],
)
def test_a_reply_is_compared_whatever_the_server_has_parsed_out_of_it(evaluated, reply, expected):
    assert agrees(WITH_TOOLS.model_copy(update={"answer": evaluated}), reply) is expected


def test_a_history_of_tool_calls_is_sent_as_openais_api_has_it():
    _, asking, result = probe_request(WITH_TOOLS, "model")["messages"]
    (call,) = asking["tool_calls"]
    assert call["function"]["arguments"] == '{"symbol": "AMD"}'
    assert result["tool_call_id"] == call["id"] != ""
