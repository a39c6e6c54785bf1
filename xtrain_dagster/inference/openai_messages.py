"""The turns and tools of a request to OpenAI's API, in the form in which they were scored."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from xtrain_dagster.base.text_parts import join_parts
from xtrain_dagster.inference.tool_order import Tool, in_served_order

TEXT_PARTS = ("text", "input_text", "output_text")
ROLES = ("system", "developer", "user", "assistant", "tool")

Turn = dict[str, Any]


class BadRequestError(ValueError):
    """The message is for the client."""


def media_in(messages: Any) -> list[str]:
    """The types of the parts that are not text."""
    with _reading("messages"):
        lists = [turn["content"] for turn in messages if isinstance(turn.get("content"), list)]
        return sorted({str(part.get("type")) for parts in lists for part in parts} - {*TEXT_PARTS})


def require_unicode(value: Any, field: str) -> None:
    """JSON can spell half of a surrogate pair, which no tokenizer takes."""
    try:
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise BadRequestError(f"The text of {field} is not valid Unicode.") from None


def scored_messages(messages: Any) -> list[Turn]:
    if not isinstance(messages, list) or not messages:
        raise BadRequestError("messages must be a list of at least one turn.")
    if media := media_in(messages):
        raise BadRequestError(f"This release is asked with text only, not {', '.join(media)}.")
    require_unicode(messages, "messages")
    with _reading("messages"):
        return [_as_scored(turn) for turn in messages]


def scored_tools(tools: Any) -> list[Tool]:
    """The Responses API has a function's fields beside its type, and templates want them nested."""
    require_unicode(tools, "tools")
    with _reading("tools"):
        return in_served_order(map(_nested, tools or ())) or []


def messages_of_input(body: Mapping[str, Any]) -> list[Turn]:
    """A request to the Responses API as the turns of a chat."""
    items = body.get("input")
    if not isinstance(items, str | list) or items == []:
        raise BadRequestError("input must be text, or a list of at least one item.")
    with _reading("input"):
        if isinstance(items, str) or items[0].get("type") in (*TEXT_PARTS, "input_image"):
            items = [{"role": "user", "content": items}]
        turns = _turns_of(items)
    if (instructions := body.get("instructions")) is None:
        return turns
    return [{"role": "system", "content": instructions}, *turns]


def _turns_of(items: list[dict[str, Any]]) -> list[Turn]:
    """Reasoning, an answer and calls are items of their own there, and parts of one turn here."""
    turns: list[Turn] = []
    for item in items:
        kind, last = item.get("type") or "message", turns[-1] if turns else {}
        if kind == "reasoning":
            text = "".join(part["text"] for part in item.get("content") or ())
            turns.append({"role": "assistant", "reasoning_content": text or None})
        elif kind == "message":
            if item["role"] == last.get("role") == "assistant" and "content" not in last:
                last["content"] = item["content"]
            else:
                turns.append({"role": item["role"], "content": item["content"]})
        elif kind == "function_call":
            if last.get("role") != "assistant":
                turns.append({"role": "assistant"})
            function = {"name": item["name"], "arguments": item["arguments"]}
            call = {"id": item["call_id"], "type": "function", "function": function}
            turns[-1].setdefault("tool_calls", []).append(call)
        elif kind == "function_call_output":
            result = {"tool_call_id": item["call_id"], "content": item["output"]}
            turns.append({"role": "tool", **result})
        else:
            raise BadRequestError(f"input cannot hold an item of the type {kind!r:.80}.")
    return turns


def _as_scored(given: Turn) -> Turn:
    turn = {name: value for name, value in given.items() if value is not None and value != []}
    if turn["role"] not in ROLES:
        raise BadRequestError(f"A turn's role must be one of {', '.join(ROLES)}.")
    if turn["role"] == "developer":
        turn["role"] = "system"
    if not isinstance(content := turn.setdefault("content", ""), str):
        texts = [part["text"] for part in content]
        turn["content"] = "".join(texts) if turn["role"] == "assistant" else join_parts(texts)
    if "reasoning" in turn:
        turn.setdefault("reasoning_content", turn.pop("reasoning"))
    if "tool_calls" in turn:
        turn["tool_calls"] = [_with_read_arguments(call) for call in turn["tool_calls"]]
    return turn


def _with_read_arguments(call: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's API has them as JSON text, and a chat template wants the object."""
    function = dict(call.get("function") or call)
    if isinstance(arguments := function.get("arguments"), str):
        try:
            function["arguments"] = json.loads(arguments or "{}")
        except (ValueError, RecursionError) as error:
            raise BadRequestError(f"A tool call's arguments are not JSON: {error}") from None
    return call | {"function": function}


def _nested(tool: Tool) -> Tool:
    if (kind := tool.get("type", "function")) != "function":
        raise BadRequestError(f"A tool must be a function, not {kind!r:.80}.")
    if "function" in tool:
        return tool
    return {"type": kind, "function": {name: tool[name] for name in tool if name != "type"}}


@contextmanager
def _reading(field: str) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise BadRequestError(f"An entry of {field} lacks {error}.") from None
    except (AttributeError, TypeError):
        raise BadRequestError(f"{field} does not have the form of OpenAI's API.") from None
