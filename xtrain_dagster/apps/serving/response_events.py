"""A chat completion, whole or in chunks, as a response of the Responses API and as its events."""

import copy
import itertools
import time
import uuid
from collections.abc import Iterator
from typing import Any

from xtrain_dagster.apps.serving.request import ModelRequest
from xtrain_dagster.inference.process import Json

REPEATED = ("instructions", "max_output_tokens", "metadata", "reasoning", "text", "user")


class ResponseWriter:
    """`response` is complete once the events of `end` have been taken."""

    def __init__(self, request: ModelRequest, model: str) -> None:
        given = request.given
        self.response: Json = {
            "id": request.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "parallel_tool_calls": given.get("parallel_tool_calls", True),
            "tool_choice": given.get("tool_choice", "auto"),
            "tools": given.get("tools", []),
            "temperature": request.body["temperature"],
            "top_p": request.body["top_p"],
            "store": False,
            **{name: given.get(name) for name in REPEATED},
        }
        self._numbers = itertools.count()
        self._places: dict[str | int, int] = {}
        """In the output: of the reasoning, of the message, and of each call by its number."""
        self._is_cut = False

    def begin(self) -> Iterator[Json]:
        yield self._event("created", response=self.response)
        yield self._event("in_progress", response=self.response)

    def take(self, part: Json) -> Iterator[Json]:
        for choice in part["choices"]:
            said = choice.get("delta") or choice.get("message") or {}
            if thought := said.get("reasoning_content") or said.get("reasoning"):
                yield from self._think(thought)
            if said.get("content"):
                yield from self._say(said["content"], (choice.get("logprobs") or {}).get("content"))
            for number, call in enumerate(said.get("tool_calls") or ()):
                yield from self._call(
                    call.get("index", number) if "delta" in choice else number, call
                )
            if "confidence" in choice:
                self.response["confidence"] = choice["confidence"]
            self._is_cut |= choice.get("finish_reason") == "length"
        if part.get("usage"):
            self.response["usage"] = _usage(part["usage"])

    def end(self) -> Iterator[Json]:
        status = self.response["status"] = "incomplete" if self._is_cut else "completed"
        if self._is_cut:
            self.response["incomplete_details"] = {"reason": "max_output_tokens"}
        yield from self._close(status)
        yield self._event(status, response=self.response)

    def _think(self, text: str) -> Iterator[Json]:
        if "reasoning" not in self._places:
            item: Json = {"type": "reasoning", "id": _new_id("rs"), "summary": [], "content": []}
            yield from self._open("reasoning", item, {"type": "reasoning_text", "text": ""})
        item, place = self._item(self._places["reasoning"])
        item["content"][0]["text"] += text
        yield self._event("reasoning_text.delta", **place, content_index=0, delta=text)

    def _say(self, text: str, logprobs: list[Json] | None) -> Iterator[Json]:
        if "message" not in self._places:
            item: Json = {
                "type": "message",
                "id": _new_id("msg"),
                "role": "assistant",
                "content": [],
            }
            part = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
            yield from self._open("message", item, part)
        item, place = self._item(self._places["message"])
        item["content"][0]["text"] += text
        item["content"][0]["logprobs"] += logprobs or []
        yield self._event(
            "output_text.delta", **place, content_index=0, delta=text, logprobs=logprobs or []
        )

    def _call(self, number: int, call: Json) -> Iterator[Json]:
        function = call.get("function") or {}
        if number not in self._places:
            item: Json = {"type": "function_call", "id": _new_id("fc"), "call_id": call.get("id")}
            yield from self._open(number, item | {"name": function.get("name"), "arguments": ""})
        if text := function.get("arguments"):
            item, place = self._item(self._places[number])
            item["arguments"] += text
            yield self._event("function_call_arguments.delta", **place, delta=text)

    def _open(self, key: str | int, item: Json, part: Json | None = None) -> Iterator[Json]:
        yield from self._close("completed")
        index = self._places[key] = len(self.response["output"])
        self.response["output"].append(item | {"status": "in_progress"})
        item, place = self._item(index)
        yield self._event("output_item.added", output_index=index, item=item)
        if part:
            item["content"].append(part)
            yield self._event("content_part.added", **place, content_index=0, part=part)

    def _close(self, status: str) -> Iterator[Json]:
        """Of the last item, if there is one."""
        if not self.response["output"]:
            return
        item, place = self._item(len(self.response["output"]) - 1)
        item["status"] = status
        if item["type"] == "function_call":
            call = {"name": item["name"], "arguments": item["arguments"]}
            yield self._event("function_call_arguments.done", **place, **call)
        else:
            (part,) = item["content"]
            said = {name: part[name] for name in ("text", "logprobs") if name in part}
            yield self._event(f"{part['type']}.done", **place, content_index=0, **said)
            yield self._event("content_part.done", **place, content_index=0, part=part)
        yield self._event("output_item.done", output_index=place["output_index"], item=item)

    def _item(self, index: int) -> tuple[Json, Json]:
        item = self.response["output"][index]
        return item, {"item_id": item["id"], "output_index": index}

    def _event(self, kind: str, **fields: Any) -> Json:
        number = next(self._numbers)
        return {"type": f"response.{kind}", "sequence_number": number, **copy.deepcopy(fields)}


def _usage(usage: Json) -> Json:
    """The API has no way to say that an engine does not count cached or reasoning tokens."""
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    reasoning = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0
    return {
        "input_tokens": usage["prompt_tokens"],
        "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
        "output_tokens": usage["completion_tokens"],
        "output_tokens_details": {"reasoning_tokens": reasoning},
        "total_tokens": usage["total_tokens"],
    }


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"
