"""The one record type that every row format becomes."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

Kind = Literal["conversation", "preference", "feedback", "prompt", "text"]

Message = dict[str, Any]
"""As chat templates take it: `role` and `content` (always text), and perhaps `reasoning_content`,
`tool_calls` (each `{type, function: {name, arguments}}`, arguments as an object), `tool_call_id`,
`name` and `weight` (0 turns the loss off for an assistant's turn)."""

_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


@dataclass(frozen=True, slots=True)
class Row:
    id: str
    """A hash of the content."""
    kind: Kind
    messages: tuple[Message, ...] = ()
    """The whole conversation; for preference, feedback and prompt rows, the prompt alone."""
    tools: tuple[dict[str, Any], ...] = ()
    chosen: tuple[Message, ...] = ()
    """The preferred reply; for feedback, the reply that `label` judges."""
    rejected: tuple[Message, ...] = ()
    label: bool | None = None
    text: str = ""
    """The document; for a prompt row, the reference answer."""


def with_reply(row: Row) -> list[Message]:
    """All its turns, ending on the reply that counts as right. A document has none."""
    if row.kind == "prompt":
        return [*row.messages, {"role": "assistant", "content": row.text}]
    return [*row.messages, *row.chosen]


def without_weights(turns: Iterable[Message]) -> list[Message]:
    """As a model is asked them. `weight` is for training alone."""
    return [{name: each[name] for name in each if name != "weight"} for each in turns]


def dump_row(row: Row) -> str:
    """The row's content as it is stored and hashed."""
    names = ("kind", "messages", "tools", "chosen", "rejected", "label", "text")
    return _encode({n: value for n in names if (value := getattr(row, n)) or value is False})


def content_id(content: str) -> str:
    return hashlib.sha256(content.encode()).hexdigest()[:32]


def load_row(row_id: str, content: str) -> Row:
    fields: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in json.loads(content).items()
    }
    return Row(row_id, **fields)
