"""Finding a row of a `predict` file among the notes of what its release was asked."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from xtrain_dagster.base.home import Home
from xtrain_dagster.pipeline.predict.notes import HEADING, NotedRow, NoteHeading, PredictionNotes

DAMAGE = (OSError, KeyError, TypeError, ValueError, pa.ArrowException)
"""A note that cannot be read is as one that was never written."""


@dataclass
class Noted:
    """All that one release answered to files with the same columns and the same `--input`."""

    heading: NoteHeading
    paths: list[Path]
    matches: int
    """The rows of the file in hand that it is known to have written."""

    def find(self, column: str, value: int) -> list[NotedRow]:
        """`column` is prompt or letters."""
        values, order = self._sorted[column]
        found = order[values.searchsorted(value) : values.searchsorted(value, "right")]
        return [NotedRow(*(each[at] for each in self._columns)) for at in found]

    @cached_property
    def _columns(self) -> list[NDArray[Any]]:
        tables = [table for path in self.paths if (table := _table(path, None)) is not None]
        joined = pa.concat_tables(tables, promote_options="default") if tables else None
        return [joined[name].to_numpy() if joined else np.empty(0) for name in NotedRow._fields]

    @cached_property
    def _sorted(self) -> dict[str, tuple[NDArray[np.int64], NDArray[np.int64]]]:
        named = dict(zip(NotedRow._fields, self._columns, strict=True))
        orders = {name: np.argsort(named[name]) for name in ("prompt", "letters")}
        return {name: (named[name][order], order) for name, order in orders.items()}


def noted_for(home: Home, recipe: str, release: int, signatures: Sequence[int]) -> list[Noted]:
    """Those that wrote most of the rows with these signatures come first, and then the newest."""
    paths: dict[NoteHeading, list[Path]] = {}
    for path in PredictionNotes(home, recipe).of_release(release):
        with suppress(*DAMAGE):
            heading = json.loads(pq.read_schema(path).metadata[HEADING])
            paths.setdefault(NoteHeading.from_stored(heading, path), []).append(path)
    found = [Noted(each, paths[each], _matches(paths[each], signatures)) for each in paths]
    return sorted(found, key=lambda each: -each.matches)


def other_recipes(home: Home, recipe: str) -> Iterator[str]:
    folders = sorted(home.traffic.iterdir()) if home.traffic.is_dir() else []
    return (folder.name for folder in folders if folder.name != recipe)


def _matches(paths: list[Path], signatures: Sequence[int]) -> int:
    wanted, found = pa.array(signatures, pa.int64()), set()
    for path in paths:
        if (table := _table(path, ["signature"])) is not None:
            found.update(table["signature"].filter(pc.is_in(table["signature"], wanted)).to_numpy())
    return len(found)


def _table(path: Path, columns: list[str] | None) -> pa.Table | None:
    with suppress(*DAMAGE), pq.ParquetFile(path) as file:
        return file.read(columns)
    return None
