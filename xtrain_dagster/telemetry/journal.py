"""The JSONL file. Every job of a run appends to it, and all else is read back from it."""

import math
import numbers
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from xtrain_dagster.base.record import Record
from xtrain_dagster.recipe.telemetry import Scalar

LineKind = Literal["span_start", "span_stop", "event"]
Attributes = dict[str, Scalar | list[str]]


class Line(Record):
    format: Literal[1] = 1
    kind: LineKind
    name: str
    timestamp_msec: int
    step: int
    """Steps done by then, those of earlier jobs included."""
    attributes: Attributes
    job: str
    """The job's trace id."""
    span: str
    """The span that starts or stops, or that the event belongs to."""
    parent: str | None = None

    def number(self, name: str) -> float | None:
        value = self.attributes.get(name)
        return None if isinstance(value, bool | str | list) else value


def plain(attributes: Mapping[str, object]) -> Attributes:
    """Values that both JSON and OpenTelemetry can hold. A None is left out."""
    return {_text(name): _plain(value) for name, value in attributes.items() if value is not None}


def _plain(value: object) -> Scalar | list[str]:
    if isinstance(value, list | tuple):
        return [_text(each) for each in value]
    if isinstance(value, bool):
        return value
    if isinstance(value, numbers.Integral):
        # A long run's FLOPs overflow OTLP's 64-bit integers.
        return int(value) if abs(int(value)) < 2**63 else float(value)
    if hasattr(value, "__float__"):
        number = float(value)
        return number if math.isfinite(number) else str(number)
    return _text(value)


def _text(value: object) -> str:
    return str(value).encode(errors="replace").decode()


def parse(text: bytes) -> Line | None:
    """None for a line that a kill cut short."""
    try:
        return Line.model_validate_json(text)
    except ValidationError:
        return None


def read_journal(path: Path) -> Iterator[Line]:
    if path.is_file():
        with path.open("rb") as file:
            yield from filter(None, map(parse, file))


class Journal:
    """Each line reaches the operating system at once, so SIGKILL loses at most part of one."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("a+b")
        self._file.seek(0)
        whole_lines = sum(len(text) for text in self._file if text.endswith(b"\n"))
        self.start = self._file.truncate(whole_lines)
        """The offset of this job's first line."""

    def write(self, line: Line) -> None:
        self._file.write(line.model_dump_json(exclude_none=True).encode() + b"\n")
        self._file.flush()

    def close(self) -> None:
        with suppress(OSError):  # a full disk fails the closing flush as it did the write
            self._file.close()
