"""What a writer is given, and any value as text."""

import base64
import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple

from xtrain_dagster.stages.data.values import Typed

_encode = json.JSONEncoder(ensure_ascii=False).encode


class OutputRow(NamedTuple):
    values: dict[str, Any]
    schema: Any = None
    """Arrow's, where the input has one."""


@dataclass(frozen=True)
class Column:
    """How a workbook shows a column of a sheet that people fill in."""

    width: int
    wraps: bool = True
    """Otherwise the text is cut off at the cell's edge."""
    number_format: str = "General"
    choices: tuple[str, ...] = ()
    """For a drop-down."""


@dataclass(frozen=True)
class Rows:
    """They may be gone through several times, and are never all in memory."""

    names: list[str]
    read: Callable[[], Iterator[OutputRow]]
    title: str = "predictions"
    layout: Mapping[str, Column] | None = None

    def cells(self) -> Iterator[list[Any]]:
        return ([row.values.get(name) for name in self.names] for row in self.read())


def text_of(value: Any) -> str:
    if isinstance(value, str):
        return writable(value)
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bool | Typed | dict | list | tuple):
        return json_of(value)
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeError:
            return base64.b64encode(value).decode()
    return f"{value:f}" if isinstance(value, Decimal) else str(value)


def json_of(value: Any) -> str:
    """With each number as it was spelt, which `json.dumps` does not keep."""
    if isinstance(value, dict):
        members = (f"{json_of(str(name))}: {json_of(each)}" for name, each in value.items())
        return "{" + ", ".join(members) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(json_of, value)) + "]"
    if isinstance(value, Typed):
        return value.text
    if isinstance(value, Decimal):
        return text_of(value)
    if isinstance(value, float) and not math.isfinite(value):  # JSON has no such numbers.
        return "null" if math.isnan(value) else f'"{value}"'
    return writable(
        _encode(value if isinstance(value, str | int | float | None) else text_of(value))
    )


def writable(text: str) -> str:
    """A damaged byte of the input is shown as an escape."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
