"""Whether a server really answers as the evaluated weights did."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from xtrain_dagster.apps.serving.errors import RequestError
from xtrain_dagster.apps.serving.parameters import CHAT
from xtrain_dagster.apps.serving.served_model import ServedModel
from xtrain_dagster.inference.probes import Probe
from xtrain_dagster.stages.data.eval_sets.answers import (
    CALL,
    THINK,
    THINK_END,
    read_calls,
    read_json,
    same_json,
)
from xtrain_dagster.stages.data.row import Message

# Two servers round differently, so greedy answers can part ways at a near tie, and the longer they
# are the likelier that is. Other weights part ways at once, and on most prompts.
CHARACTERS_COMPARED = 40
GREETING = Probe(messages=({"role": "user", "content": "Hello"},), max_new_tokens=1, answer="")


async def check_answers(served: ServedModel) -> str:
    """Raises unless most probes get the evaluated answer. Says what was checked."""
    probes, number = served.release.probes.items, served.release.listing.number
    if not probes:
        await _ask(served, GREETING)
        return "it answers, but its evaluation left no answers to compare with"
    wrong = []
    for probe in probes:
        reply = await _ask(served, probe)
        if not agrees(probe, reply):
            said = _text(reply) or json.dumps(reply.get("tool_calls") or "")
            wrong.append(f"expected {probe.answer[:80]!r}, got {said[:80]!r}")
    if 2 * len(wrong) >= len(probes):
        raise served.server.process.failure(
            f"The server does not answer as release {number} did in its evaluation, on "
            f"{len(wrong)} of {len(probes)} prompts: {wrong[0]}"
        )
    return f"{len(probes) - len(wrong)} of {len(probes)} evaluation prompts got the expected answer"


def agrees(probe: Probe, reply: Message) -> bool:
    """A server may take the reasoning and the tool calls out of the text, or leave them in."""
    evaluated = read_calls(probe.answer, probe.tools)
    if calls := [call["function"] for call in reply.get("tool_calls") or ()]:
        if not evaluated:  # cut short, or in a form that only the server reads
            return all(call["name"] in probe.answer for call in calls)
        made = [[call["name"], read_json(call["arguments"])] for call in calls]
        return same_json(made, [[*call] for call in evaluated])
    text, expected = _text(reply), probe.answer
    if evaluated is None and CALL not in text:  # The server dropped a call that was cut short.
        expected = expected.partition(CALL)[0]
    return _opening(text) == _opening(expected)


def probe_request(probe: Probe, model: str) -> dict[str, Any]:
    return {
        "model": model,
        "messages": list(_in_openai_form(probe.messages)),
        "max_tokens": probe.max_new_tokens,
        "temperature": 0,
        **({"tools": probe.tools} if probe.tools else {}),
    }


async def _ask(served: ServedModel, probe: Probe) -> Message:
    """As a client's request is answered, so with the release's labels or schema."""
    body = probe_request(probe, served.release.bundle.served_name)
    if served.labels:
        del body["max_tokens"]
    try:
        (reply,) = [part async for part in served.answer(served.read(CHAT, body))]
    except RequestError as error:
        failure = f"The server failed a test prompt: {error.reason:.300}"
        raise served.server.process.failure(failure.rstrip(".")) from None
    return reply["choices"][0]["message"]


def _in_openai_form(messages: Sequence[Message]) -> Iterator[Message]:
    """OpenAI's API wants arguments as text, and ids that tie each result to its call."""
    unanswered: list[str] = []
    for turn, message in enumerate(messages):
        if message.get("tool_calls"):
            calls: list[dict[str, Any]] = [
                {
                    "id": call.get("id") or f"call{turn:03d}{n:02d}",
                    "type": "function",
                    "function": {
                        "name": call["function"]["name"],
                        "arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False),
                    },
                }
                for n, call in enumerate(message["tool_calls"])
            ]
            unanswered = [call["id"] for call in calls]
            yield message | {"tool_calls": calls}
        elif message["role"] == "tool":
            yield {"tool_call_id": unanswered.pop(0) if unanswered else "", **message}
        else:
            yield message


def _text(reply: Message) -> str:
    reasoning = reply.get("reasoning") or reply.get("reasoning_content") or ""
    return reasoning + (reply.get("content") or "")


def _opening(answer: str) -> str:
    return re.sub(rf"\s|{THINK}|{THINK_END}", "", answer)[:CHARACTERS_COMPARED]
