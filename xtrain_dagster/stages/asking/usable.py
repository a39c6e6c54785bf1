"""Whether a reply can be used, whatever its server was asked to hold it to."""

import json
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

from xtrain_dagster.stages.asking.refusing import is_refusal
from xtrain_dagster.stages.asking.request import Failure, Reply, Request
from xtrain_dagster.stages.data.eval_sets.answers import CALL, THINK, THINK_END, read_calls

WRAPPER = "answer"
"""The one key of the object in which an endpoint gives a label, or JSON that is no object."""
FENCED = re.compile(r"```(?:json)?(.*)```", re.S | re.I)


def checked(request: Request, reply: Reply) -> Reply:
    """With the text that `Reply` promises, or with a failure and no text."""
    text, failure = ("", reply.failure) if reply.failure else _read(request, reply.text)
    return replace(reply, text=text, failure=failure)


def _read(request: Request, said: str) -> tuple[str, Failure | None]:
    text = _without_reasoning(said.strip())
    if all(each.isspace() or unicodedata.category(each) == "Cf" for each in text):
        return "", "empty"
    try:
        text.encode()  # JSON can spell half of a surrogate pair.
        if request.labels:
            return _label(text, request.labels), None
        if request.schema is not None:
            return _fitting(text, request.schema), None
        if request.tools and CALL in text:
            _require_calls(text, request.tools)
            return text, None
    except (ValueError, RecursionError):
        return "", "refused" if is_refusal(text) else "unreadable"
    return ("", "refused") if is_refusal(text) else (text, None)


def _require_calls(text: str, tools: Sequence[dict[str, Any]]) -> None:
    calls, known = read_calls(text, tools), {t.get("function", t).get("name") for t in tools}
    if not calls or not all(name in known and isinstance(given, dict) for name, given in calls):
        raise ValueError("it is no call of a given tool")


def _without_reasoning(text: str) -> str:
    """Some templates open the reasoning in the prompt. An answer may also quote the tags."""
    before, closed, after = text.partition(THINK_END)
    is_quoted = THINK in before or text.startswith(("{", "[", '"', "```"))
    if text.startswith(THINK) or (closed and not is_quoted):
        return after.strip()
    return text


def _label(text: str, labels: Sequence[str]) -> str:
    if text in labels:
        return text
    if (text := _unfenced(text)).startswith(("{", '"')):
        value = json.loads(text, parse_int=str, parse_float=str)
        if isinstance(value, dict) and len(value) == 1:
            (value,) = value.values()
        text = value if isinstance(value, str) else json.dumps(value)
    if text in labels:
        return text
    # It raises unless just one label is meant.
    (label,) = (each for each in labels if _plain(each) == _plain(text))
    return label


def _fitting(text: str, schema: Mapping[str, Any]) -> str:
    from jsonschema import Draft202012Validator  # It is slow to import.

    text = _unfenced(text)
    value = json.loads(text, parse_constant=_no_number, object_pairs_hook=_each_key_once)
    json.dumps(value, ensure_ascii=False).encode()
    fits = Draft202012Validator(schema).is_valid
    is_wrapped = schema.get("type") != "object" and isinstance(value, dict)
    if is_wrapped and [*value] == [WRAPPER] and fits(value[WRAPPER]):
        return json.dumps(value[WRAPPER], ensure_ascii=False)
    if not fits(value):
        raise ValueError("it does not fit the schema")
    return text


def _unfenced(text: str) -> str:
    fenced = FENCED.fullmatch(text)
    return fenced[1].strip() if fenced else text


def _plain(label: str) -> str:
    return label.strip().removesuffix(".").casefold()


def _no_number(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


def _each_key_once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(value := dict(pairs)) < len(pairs):
        raise ValueError("it gives a key twice")
    return value
