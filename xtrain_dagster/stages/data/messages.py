"""Turns in OpenAI's and ShareGPT's spellings, as chat templates take them."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from xtrain_dagster.stages.data.row import Message
from xtrain_dagster.stages.data.values import BadRowError, as_text, parse_json, structured

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "assistant"),
}
TEXT_PARTS = ("text", "input_text", "output_text")
MEDIA = ("image", "images", "image_url", "audio", "audios", "video", "videos")
_ROLE = r"""["'](role|from)["']\s*:\s*["'](""" + "|".join(ROLES) + """)["']"""
# A reply that is itself a JSON list may well have a `role`, but hardly one of these.
_TURNS_IN_A_CELL = re.compile(rf"""\[\s*\{{\s*(["']content["'].*?)?{_ROLE}""", re.I | re.S)


def turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def holds_turns(value: Any) -> bool:
    if isinstance(value, str):
        return value.startswith("[") and _TURNS_IN_A_CELL.match(value) is not None
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and any(str(key).lower() in ("role", "from") for key in first)


def read_turns(value: Any) -> list[Message]:
    value = structured(value)
    turns = [value] if isinstance(value, dict) else value or []
    if not isinstance(turns, list):
        raise BadRowError("its messages are not a list of turns")
    return [_read_turn(each, number) for number, each in enumerate(turns, 1)]


def refuse_media(fields: dict[str, Any]) -> None:
    for name in MEDIA:
        if fields.get(name) not in (None, "", []):
            raise BadRowError(f"it holds an image, audio or video ({name}), and xtrain trains text")


def check_order(turns: Sequence[Message]) -> None:
    for number, (before, after) in enumerate(pairwise(turns), 2):
        role = after["role"]
        if role == before["role"] and role in ("user", "assistant"):
            raise BadRowError(f"turns {number - 1} and {number} are both the {role}'s")
        if role == "tool" and before["role"] not in ("assistant", "tool"):
            raise BadRowError(f"turn {number} is a tool's result, and nothing called the tool")


def join_calls(turns: Sequence[Message]) -> list[Message]:
    """ShareGPT gives each call a turn of its own, where templates expect one turn."""
    joined: list[Message] = []
    for each in turns:
        is_call = "tool_calls" in each and not each["content"]
        if is_call and joined and joined[-1]["role"] == "assistant":
            calls = [*joined[-1].get("tool_calls", ()), *each["tool_calls"]]
            joined[-1] = {**joined[-1], "tool_calls": calls}
        else:
            joined.append(each)
    return joined


def read_tools(value: Any) -> list[dict[str, Any]]:
    value = structured(value) or []
    tools = [structured(each) for each in (value if isinstance(value, list) else [value])]
    if not all(isinstance(each, dict) for each in tools):
        raise BadRowError("its tools are not a list of objects")
    return [*map(_as_function, tools)]


def _as_function(tool: dict[str, Any]) -> dict[str, Any]:
    if "function" in tool:
        return tool
    return {"type": "function", "function": {name: tool[name] for name in tool if name != "type"}}


def _read_turn(given: Any, number: int) -> Message:
    if not isinstance(given, dict):
        raise BadRowError(f"turn {number} is not an object with a role and content")
    fields = {str(k).strip().lower(): v for k, v in given.items() if v is not None}
    speaker = as_text(fields.get("role", fields.get("from"))).strip().lower()
    if speaker not in ROLES:
        raise BadRowError(f"turn {number} has the unknown role {speaker[:40]!r}")
    refuse_media(fields)
    content = fields.get("content", fields.get("value", fields.get("text")))
    calls = fields.get("tool_calls") or fields.get("function_call")
    if speaker.endswith("_call"):
        content, calls = "", content
    message = turn(ROLES[speaker], _read_content(content))
    if message["role"] == "assistant":
        if reasoning := as_text(fields.get("reasoning_content") or fields.get("reasoning")):
            message["reasoning_content"] = reasoning
        if calls := structured(calls):
            message["tool_calls"] = [*map(_read_call, calls if type(calls) is list else [calls])]
        if (weight := fields.get("weight", 1)) not in (0, 1, "0", "1"):
            raise BadRowError(f"turn {number} has a weight other than 0 or 1")
        if weight in (0, "0"):
            message["weight"] = 0
    for name in ("tool_call_id", "name"):
        if fields.get(name):
            message[name] = as_text(fields[name])
    return message


def _read_content(content: Any) -> str:
    parts = [content] if isinstance(content, dict) else content
    if not isinstance(parts, list):
        return as_text(content)
    kinds = [str(part.get("type", "")) for part in parts if isinstance(part, dict)]
    for kind in kinds:
        if kind == "file" or any(media in kind for media in MEDIA):
            raise BadRowError(f"it holds an image, audio or file ({kind}), and xtrain trains text")
    if parts and not any(kind in TEXT_PARTS for kind in kinds):
        return as_text(content)  # a JSON answer, or a tool's result
    if any(kind not in TEXT_PARTS for kind in kinds):
        raise BadRowError("its content has a part that is not text")
    return "".join(as_text(each.get("text") if type(each) is dict else each) for each in parts)


def _read_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not function.get("name"):
        raise BadRowError("a tool call has no name")
    arguments = function.get("arguments") or function.get("parameters") or {}
    try:
        while isinstance(arguments, str):  # Some exports encode them twice.
            arguments = parse_json(arguments)
    except BadRowError as error:
        raise BadRowError(f"a tool call's arguments are {error}") from None
    if not isinstance(arguments, dict):
        raise BadRowError("a tool call's arguments are not an object")
    named = {"name": as_text(function["name"]), "arguments": arguments}
    identified = {"id": as_text(call["id"])} if call.get("id") else {}
    return {**identified, "type": "function", "function": named}
