"""The folder of `source_rows`: an Arrow file for each file that was read, and their list."""

from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa
from pydantic import Field

from xtrain_dagster.base.record import Record, Stored
from xtrain_dagster.stages.data.arrow_files import map_table
from xtrain_dagster.stages.data.sources.pinned import Role

INDEX = "parts.json"
# The columns of `parse.Parsed`.
SCHEMA = pa.schema(
    {
        "line": pa.int64(),
        "id": pa.string(),
        "row": pa.large_string(),
        "key": pa.int64(),
        "prompt": pa.int64(),
        "reason": pa.string(),
        "detail": pa.string(),
        "found": pa.string(),
        "answer": pa.int64(),
        "raw_prompt": pa.int64(),
        "raw_answer": pa.int64(),
        "slices": pa.string(),
        "teacher": pa.string(),
        "made_from": pa.string(),
        "passage": pa.large_string(),
    }
)


class Part(Record):
    name: str
    """The file that was read, as the user knows it."""
    source: str
    role: Role
    stored: str
    rows: int
    is_feedback: bool = Field(default=False, exclude_if=lambda is_feedback: not is_feedback)
    """Its rows are people's corrections and approvals, of `source: feedback`."""


class Parts(Stored):
    FORMAT = 3

    parts: tuple[Part, ...]


def read_parts(folder: Path) -> dict[Part, pa.Table]:
    return {part: map_table(folder / part.stored) for part in Parts.read(folder / INDEX).parts}


def open_parts(folder: Path) -> tuple[tuple[Part, ...], pa.Table]:
    """The parts, and all their rows in the order in which they were read."""
    tables = read_parts(folder)
    return tuple(tables), joined(tables.values())


def joined(tables: Iterable[pa.Table]) -> pa.Table:
    """Earlier formats lack the last columns, which become nulls."""
    return pa.concat_tables([SCHEMA.empty_table(), *tables], promote_options="default")
