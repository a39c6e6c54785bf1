"""A request as the body of a chat completion, in the form that one endpoint takes."""

import json
import re
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from xtrain_dagster.recipe.teacher import AskedModel
from xtrain_dagster.stages.asking.request import with_instruction
from xtrain_dagster.stages.asking.stored_replies import KeyedRequest
from xtrain_dagster.stages.asking.usable import WRAPPER
from xtrain_dagster.stages.data.row import Message

Body = dict[str, Any]

ABOUT_THE_FORMAT = re.compile(r"response.format|schema|structured.output|grammar", re.I)


class ChatBodies:
    """It begins with what most servers take, and learns from what this one refuses."""

    def __init__(self, spec: AskedModel) -> None:
        self.spec = spec
        self._limit_field, self._takes_temperature = "max_tokens", True
        self._not_strict: set[str] = set()
        self._not_held: set[str] = set()

    def body(self, keyed: KeyedRequest, temperature: float) -> Body:
        request, turns = keyed.request, keyed.request.turns
        body: Body = {"model": self.spec.model, self._limit_field: keyed.allowance}
        if self._takes_temperature:
            body["temperature"] = temperature
        if request.tools:
            body["tools"] = request.tools
        schema = {"type": "string", "enum": request.labels} if request.labels else request.schema
        if schema is not None and keyed.form not in self._not_held:
            strict = keyed.form not in self._not_strict
            named = {"name": "answer", "strict": strict, "schema": _as_object(schema)}
            body["response_format"] = {"type": "json_schema", "json_schema": named}
        elif request.schema is not None:
            turns = _with_schema(turns, request.schema)
        body |= {"messages": [*_sent_turns(turns)], **self.spec.extra_body}
        return {name: value for name, value in body.items() if value is not None}

    def adapt(self, keyed: KeyedRequest, sent: Body, complaint: str) -> str | None:
        """What the next body does differently, if that can answer the server's complaint."""
        if "max_tokens" in sent and "max_completion_tokens" in complaint:
            self._limit_field = "max_completion_tokens"
            return "max_tokens is sent as max_completion_tokens"
        is_ours = "temperature" in sent and "temperature" not in self.spec.extra_body
        if is_ours and "temperature" in complaint.lower():
            self._takes_temperature = False
            return "no temperature is sent"
        if "response_format" in sent and ABOUT_THE_FORMAT.search(complaint):
            if sent["response_format"]["json_schema"]["strict"]:
                self._not_strict.add(keyed.form)
                return "the schema is not sent as strict, and replies are checked here"
            self._not_held.add(keyed.form)
            return "no response_format is sent, and replies are checked here"
        return None


def _as_object(schema: Mapping[str, Any]) -> Body:
    """OpenAI takes no other root."""
    plain = _without_options(schema)
    if plain.get("type") == "object":
        return plain
    shared: Body = {name: plain.pop(name) for name in ("$defs", "definitions") if name in plain}
    fields = {"properties": {WRAPPER: plain}, "required": [WRAPPER], "additionalProperties": False}
    return {"type": "object", **fields, **shared}


def _without_options(schema: Mapping[str, Any]) -> Body:
    return {name: value for name, value in schema.items() if not name.startswith("x-")}


def _with_schema(turns: list[Message], schema: Mapping[str, Any]) -> list[Message]:
    text = json.dumps(_without_options(schema), ensure_ascii=False)
    line = f"Reply with JSON alone. It must fit this schema: {text}"
    return [*with_instruction(turns, line)]


def _sent_turns(turns: list[Message]) -> Iterator[Message]:
    """The API wants arguments as text, and an id that joins each call to its result."""
    unanswered: deque[str] = deque()
    for place, turn in enumerate(turns):
        sent: Message = {name: turn[name] for name in ("role", "content", "name") if name in turn}
        if calls := turn.get("tool_calls"):
            sent["tool_calls"] = [_sent_call(c, f"c{place:04}{n:04}") for n, c in enumerate(calls)]
            unanswered = deque(call["id"] for call in sent["tool_calls"])
        if turn["role"] == "tool":
            following = unanswered.popleft() if unanswered else ""
            sent["tool_call_id"] = turn.get("tool_call_id", following)
        yield sent


def _sent_call(call: Body, new_id: str) -> Body:
    function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}
    return {"id": call.get("id", new_id), "type": "function", "function": function}
