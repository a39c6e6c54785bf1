"""Arrow files, written whole or not at all and mapped into memory for reading."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from xtrain_dagster.base.files import replacing

Positions = NDArray[np.int64]


def write_batches(path: Path, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
    with replacing(path) as file, pa.ipc.new_file(file, schema) as writer:
        for batch in batches:
            writer.write_batch(batch)


def map_table(path: Path) -> pa.Table:
    with pa.memory_map(str(path)) as source:
        return pa.ipc.open_file(source).read_all()


def readable_tables(paths: Iterable[Path]) -> Iterator[tuple[Path, pa.Table]]:
    """Passes over files that are gone or damaged."""
    for path in paths:
        with suppress(FileNotFoundError, pa.ArrowInvalid):
            yield path, map_table(path)


def numbers(table: pa.Table, column: str) -> Positions:
    """A column of whole numbers, with -1 where a row has none."""
    return np.asarray(table[column].fill_null(-1), np.int64)


def spans(sizes: np.ndarray, budget: float) -> list[slice]:
    """Consecutive slices, in each of which the sizes add up to about `budget`."""
    cuts = np.flatnonzero(np.diff((np.cumsum(sizes) - sizes) // budget)) + 1
    bounds = [0, *cuts.tolist(), len(sizes)]
    return [*map(slice, bounds, bounds[1:])] if len(sizes) else []


class Gather:
    """Rows by position from many batches. `Table.take` would first copy them all into one."""

    def __init__(self, table: pa.Table) -> None:
        self.schema = table.schema
        self.batches = [batch for batch in table.to_batches() if batch.num_rows]
        self.starts = np.cumsum([0, *(batch.num_rows for batch in self.batches)])

    def take(self, positions: Positions | Sequence[int]) -> pa.Table:
        order = np.argsort(positions, kind="stable")
        wanted = np.asarray(positions, np.int64)[order]
        bounds = np.searchsorted(wanted, self.starts)
        pieces = [
            self.batches[i].take(wanted[bounds[i] : bounds[i + 1]] - self.starts[i])
            for i in np.flatnonzero(np.diff(bounds))
        ]
        return pa.Table.from_batches(pieces, self.schema).take(np.argsort(order)).combine_chunks()

    def one(self, position: int) -> dict[str, object]:
        index = int(self.starts.searchsorted(position, "right")) - 1
        return self.batches[index].slice(position - self.starts[index], 1).to_pylist()[0]
