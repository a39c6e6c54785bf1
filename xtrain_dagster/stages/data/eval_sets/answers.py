"""Reading what a model wrote: its final answer, a JSON value, or tool calls."""

import ast
import json
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

THINK, THINK_END = "<think>", "</think>"
CALL, PYTHON_CALLS = "<tool_call>", "<function_calls>"
JSON_CONSTANTS = {"true": True, "false": False, "null": None}
UNREADABLE = object()

Call = tuple[str, object]
"""A function's name and its arguments."""


def final_answer(text: str, until: Iterable[str] = ()) -> str:
    """Without the reasoning, and up to the first stop string. Unfinished reasoning is no answer."""
    if THINK_END in text:
        text = text.rpartition(THINK_END)[2].lstrip()
    elif text.lstrip().startswith(THINK):
        return ""
    for stop in until:
        text = text.partition(stop)[0]
    return text


def has_thoughts(reply: Mapping[str, Any]) -> bool:
    """Whether a turn reasons before it answers. An empty `<think>` block does not."""
    thoughts = reply.get("reasoning_content") or reply["content"].rpartition(THINK_END)[0]
    return bool(thoughts.strip().removeprefix(THINK).strip())


def plain_answer(text: str) -> str:
    """The form in which two answers are the same one."""
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\xa0", " ")).strip()


def read_json(text: str) -> Any:
    """The one JSON value that the text is, bare or in a code fence; or else UNREADABLE."""
    fenced = re.fullmatch(r"```(?:json)?\s(.*)```", text.strip(), re.S | re.I)
    try:
        return json.loads(fenced[1] if fenced else text)
    except (ValueError, RecursionError):
        return UNREADABLE


def same_json(first: object, second: object) -> bool:
    """Python takes True for 1, and JSON does not."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(same_json(first[k], second[k]) for k in first)
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(same_json, first, second))
    alike = isinstance(first, bool) == isinstance(second, bool)
    return alike and first is not UNREADABLE and first == second


def read_calls(text: str, tools: Sequence[dict[str, Any]] = ()) -> list[Call] | None:
    """Calls in the Hermes, Qwen3-Coder or OLMo form, or bare JSON. None if one is malformed."""
    if CALL not in text and PYTHON_CALLS in text:
        body, closed, _ = text.partition(PYTHON_CALLS)[2].partition("</function_calls>")
        return _python_calls(body) if closed else None
    if CALL not in text:
        value = read_json(text.strip().removeprefix("[TOOL_CALLS]"))
        bare = [_json_call(each) for each in (value if isinstance(value, list) else [value])]
        return [call for call in bare if call]
    bodies = re.findall(r"<tool_call>(.*?)</tool_call>", text, re.S)
    calls = [_json_call(read_json(body)) or _tagged_call(body, tools) for body in bodies]
    readable = [call for call in calls if call]
    return readable if len(readable) == text.count(CALL) else None


def _python_calls(body: str) -> list[Call] | None:
    """One on each line, with named arguments."""
    calls: list[Call] = []
    try:
        for line in filter(None, map(str.strip, body.split("\n"))):
            call = _JsonConstants().visit(ast.parse(line, mode="eval").body)
            if not isinstance(call, ast.Call) or call.args:
                return None
            arguments = {each.arg: ast.literal_eval(each.value) for each in call.keywords}
            calls.append((ast.unparse(call.func), arguments))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return None
    return calls


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(JSON_CONSTANTS[node.id]) if node.id in JSON_CONSTANTS else node


def _json_call(value: object) -> Call | None:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        return None
    arguments = value.get("arguments", value.get("parameters", {} if len(value) == 1 else None))
    if arguments is None:
        return None
    return value["name"], read_json(arguments) if isinstance(arguments, str) else arguments


def _tagged_call(body: str, tools: Sequence[dict[str, Any]]) -> Call | None:
    function = re.fullmatch(r"\s*<function=([^>]+)>(.*)</function>\s*", body, re.S)
    if not function:
        return None
    schemas = [tool.get("function", tool) for tool in tools]
    schema: dict[str, Any] = next((each for each in schemas if each.get("name") == function[1]), {})
    types = (schema.get("parameters") or {}).get("properties") or {}
    arguments = {}
    for name, text in re.findall(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", function[2], re.S):
        # This form quotes nothing, so only the tool's schema tells "7" from 7.
        is_text = types.get(name, {}).get("type", "string") == "string"
        value = text if is_text else read_json(text.lower() if text in ("True", "False") else text)
        arguments[name] = text if value is UNREADABLE else value
    return function[1], arguments
