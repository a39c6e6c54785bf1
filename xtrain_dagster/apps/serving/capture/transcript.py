"""One request and what its client was sent: noted as it goes out, and made into captures later."""

import json
import time
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import UTC, datetime
from io import StringIO

from pydantic_core import from_json, to_json

from xtrain_dagster.apps.serving.conversation import SYSTEM_ROLES, without_media
from xtrain_dagster.apps.serving.prompts import is_users_text
from xtrain_dagster.apps.serving.redacting import text_of
from xtrain_dagster.apps.serving.request import ModelRequest
from xtrain_dagster.apps.serving.served_model import ServedModel
from xtrain_dagster.inference.openai_messages import media_in, scored_messages
from xtrain_dagster.inference.process import Json
from xtrain_dagster.personal_data.redactor import Redactor
from xtrain_dagster.stages.data.eval_sets.answers import read_json
from xtrain_dagster.stages.data.messages import turn
from xtrain_dagster.stages.data.row import Message
from xtrain_dagster.traffic.captures import Capture

ROW_FIELDS = ("role", "content", "reasoning_content", "tool_calls", "tool_call_id", "name")
WHOLE_ENDINGS = ("stop", "tool_calls")


@dataclass
class _Answer:
    content: StringIO = field(default_factory=lambda: StringIO(newline=""))
    reasoning: StringIO = field(default_factory=lambda: StringIO(newline=""))
    calls: dict[int, Json] = field(default_factory=dict)
    ending: str | None = None
    confidence: float | None = None

    def add(self, choice: Json) -> None:
        said = choice.get("delta") or choice.get("message") or {}
        self.content.write(choice.get("text") or said.get("content") or "")
        self.reasoning.write(said.get("reasoning_content") or said.get("reasoning") or "")
        for place, piece in enumerate(said.get("tool_calls") or ()):
            number = piece.get("index", place) if "delta" in choice else place
            call, function = self.calls.setdefault(number, {}), piece.get("function") or {}
            call["id"] = call.get("id") or piece.get("id")
            call["name"] = call.get("name") or function.get("name")
            call["arguments"] = call.get("arguments", "") + (function.get("arguments") or "")
        self.ending = choice.get("finish_reason") or self.ending
        self.confidence = choice.get("confidence", self.confidence)

    def as_turn(self) -> Message:
        said = turn("assistant", self.content.getvalue())
        if reasoning := self.reasoning.getvalue():
            said["reasoning_content"] = reasoning
        if self.calls:
            said["tool_calls"] = [_row_call(each) for each in self.calls.values()]
        return said


class Transcript:
    """No method but `captures` raises, or does more than copy."""

    def __init__(self, asked: ModelRequest, served: ServedModel, began: float) -> None:
        """`began` is by the monotonic clock."""
        self.id, self.size, self.fault = asked.id, 0, False
        self._asked: ModelRequest | None = asked
        self._served, self._began, self._route = served, began, asked.route
        self._answers = defaultdict[int, _Answer](_Answer)

    @property
    def is_empty(self) -> bool:
        """Whether the client got nothing of an answer."""
        return not self._answers and not self.fault

    def note(self, part: Json) -> None:
        try:
            for choice in part["choices"]:
                self._answers[choice["index"]].add(choice)
        except Exception:  # An engine's odd reply costs the capture, and not the request.
            self.fault = True

    def close(self) -> None:
        """Lets go of the request, which may hold megabytes of media. `size` is then known."""
        asked, self._asked = self._asked, None
        self._seconds = time.monotonic() - self._began
        self._at = datetime.fromtimestamp(time.time() - self._seconds, UTC)
        try:
            assert asked is not None
            self._prompts = [to_json(each) for each in _prompts(asked, self._served)]
            self._copies = asked.body.get("n", 1)
            for index, answer in self._answers.items():
                calls = sum(len(call["arguments"]) for call in answer.calls.values())
                self.size += len(self._prompts[index // self._copies]) + calls
                self.size += answer.content.tell() + answer.reasoning.tell()
        except Exception:
            self.fault = True

    def captures(self, by_recipe: Redactor | None) -> list[Capture]:
        """The release's own redactor has been over the prompts already."""
        own = self._served.redactor
        if own and by_recipe and own.redaction == by_recipe.redaction:
            by_recipe = None
        prompts = [self._prompt(json.loads(each)) for each in self._prompts]
        captures = []
        for index, answer in sorted(self._answers.items()):
            said, prompt = answer.as_turn(), prompts[index // self._copies]
            # A label is the release's own text.
            labels = [said["content"].strip()] if self._served.labels else []
            if own and not labels:
                (said,) = own.turns([said])
            if by_recipe:  # Together, since an answer may repeat a value without its cue.
                turns, tools, (said,) = by_recipe.chat(
                    prompt["messages"], prompt["tools"], said, labels=labels
                )
                prompt = prompt | {"messages": turns, "tools": tools}
            captures.append(
                Capture(
                    id=self.id,
                    choice=index,
                    at=self._at,
                    release=self._served.release.listing.number,
                    route=self._route,
                    answer=said,
                    is_whole=answer.ending in WHOLE_ENDINGS,
                    confidence=answer.confidence,
                    seconds=self._seconds,
                    **prompt,
                )
            )
        return captures

    def _prompt(self, fields: Json) -> Json:
        if "raw" in fields:
            fields["messages"] = [turn("user", text_of(fields.pop("raw"), self._served.tokenizer))]
        turns = [_row_turn(each) for each in scored_messages(fields["messages"])]
        return fields | {"messages": turns, "tools": fields.get("tools", ())}


def _prompts(asked: ModelRequest, served: ServedModel) -> list[Json]:
    """For each of them, fields of its captures."""
    body, system = asked.body, served.release.answering.system_prompt
    default = [turn("system", system)] if system else []
    if not asked.is_chat:
        return [
            {"messages": [*default, turn("user", each)], "has_default_system": bool(system)}
            if served.model and is_users_text(each, served.model)
            else {"raw": each, "is_chat": False}
            for each in body["prompt"]
        ]
    sent = asked.given.get("messages") or asked.given["input"]
    has_own = "instructions" in asked.given or (
        isinstance(sent, list) and any(each.get("role") in SYSTEM_ROLES for each in sent)
    )
    fields = {
        "messages": [*map(without_media, body["messages"])],
        "tools": body.get("tools", ()),
        "is_chat": not media_in(body["messages"]),
        "has_own_system": has_own,
        "has_default_system": bool(system) and (not has_own or body["messages"][:1] == default),
    }
    return [fields]


def _row_turn(scored: Message) -> Message:
    kept = {name: scored[name] for name in ROW_FIELDS if name in scored}
    if calls := kept.get("tool_calls"):
        kept["tool_calls"] = [
            _row_call({"id": each.get("id")} | each["function"]) for each in calls
        ]
    return kept


def _row_call(call: Json) -> Json:
    """Arguments that were cut short, or that a record cannot hold, stay text."""
    arguments = call.get("arguments") or {}
    value = read_json(arguments) if isinstance(arguments, str) else arguments
    if isinstance(value, dict) and _can_be_kept(value):
        arguments = value
    elif not isinstance(arguments, str):
        arguments = json.dumps(arguments)
    function = {"name": call.get("name"), "arguments": arguments}
    return {**({"id": call["id"]} if call["id"] else {}), "type": "function", "function": function}


def _can_be_kept(arguments: Json) -> bool:
    """Not with half a surrogate pair, a NaN, or too many levels once it lies within a record."""
    try:
        from_json(to_json([[[[[[arguments]]]]]]), allow_inf_nan=False)
    except ValueError:
        return False
    return True
