"""The names that row formats give their columns, and `data.columns` laid over them."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from xtrain_dagster.stages.data.values import BadRowError, column_name

SYSTEM = ("system", "system_prompt")
MESSAGES = ("messages", "conversations", "conversation")
PROMPT = ("prompt", "instruction", "question", "input_text")
CONTEXT = ("input", "context")
REPLY = ("completion", "output", "response", "output_text", "answer")
CHOSEN = ("chosen", "preferred_output")
REJECTED = ("rejected", "non_preferred_output")
KNOWN = frozenset({*SYSTEM, *MESSAGES, *PROMPT, *CONTEXT, *REPLY, *CHOSEN, *REJECTED, "text"})

# A mapped column hides those that would otherwise be taken in its place.
_HIDES = {
    "system": SYSTEM,
    "prompt": (*PROMPT, *MESSAGES),
    "input": (*CONTEXT, *MESSAGES),
    "output": (*REPLY, *MESSAGES),
    "answer": REPLY,
}

_cached_name = lru_cache(maxsize=4096)(column_name)


def named_fields(given: Mapping[Any, Any], columns: Mapping[str, str]) -> dict[str, Any]:
    """The row under xtrain's names."""
    fields = {_cached_name(name): value for name, value in given.items()}
    if len(fields) < len(given):
        for name, value in given.items():
            if (same := _cached_name(name)) in KNOWN and fields[same] != value:
                raise BadRowError(f"it has two columns named {same}, which differ")
    if not columns:
        return fields
    theirs = {ours: _cached_name(name) for ours, name in columns.items()}
    mapped = {ours: fields[name] for ours, name in theirs.items() if name in fields}
    hidden = {name for ours in mapped for name in (theirs[ours], *_HIDES.get(ours, ()))}
    return {name: value for name, value in fields.items() if name not in hidden} | mapped


def first_of(fields: Mapping[str, Any], names: tuple[str, ...]) -> Any:
    """The first of these columns that holds something; "" if all are blank, None if absent."""
    found = None
    for name in names:
        if name in fields:
            if (value := fields[name]) is not None and value != "":
                return value
            found = ""
    return found
