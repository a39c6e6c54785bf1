"""What a reader is told, and what it yields."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

Records = Iterator[tuple[int, Any]]
"""Each record's line, and its fields: an object, a list, JSON text to parse, or a BadRowError."""


@dataclass(frozen=True)
class Hints:
    split: str = "train"
    columns: tuple[str, ...] = ()
    """The file's own names that the recipe mentions. They help to find a header."""
    whole_documents: bool = False
