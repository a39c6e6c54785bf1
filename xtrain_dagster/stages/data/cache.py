"""Results for each row, kept by the row's content, so that new rows cost only themselves."""

import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.core.stage import Reporter
from xtrain_dagster.stages.data.arrow_files import Gather, Positions, map_table, write_batches
from xtrain_dagster.store.store import Store

SEGMENT_BYTES = 64 << 20
SEGMENT_SECONDS = 30
"""The most work that a killed run loses."""


class RowCache:
    """A folder of immutable Arrow files whose first column is `id`. Runs share it without locks."""

    def __init__(self, store: Store, name: str, settings: object, schema: pa.Schema) -> None:
        """`settings` is all that decides a row's result, the format's version included."""
        self.folder = store.cache_folder(f"{name}/{hash_value(settings)[:32]}")
        self.schema = schema
        self.tables = [schema.empty_table()]
        for path in sorted(self.folder.glob("*.arrow")):
            try:
                self.tables.append(map_table(path))
            except (OSError, pa.ArrowException):
                path.unlink(missing_ok=True)

    def ids(self) -> pa.Array:
        return pa.concat_tables(self.tables)["id"].combine_chunks()

    def find(self, ids: Sequence[str] | pa.ChunkedArray) -> Positions:
        """Each id's position, or -1."""
        wanted = ids if isinstance(ids, pa.ChunkedArray) else pa.array(ids, pa.string())
        return np.asarray(pc.index_in(wanted, self.ids()).fill_null(-1), np.int64)

    def add(
        self, results: Iterable[pa.RecordBatch], total: int, what: str, reporter: Reporter
    ) -> None:
        def reported() -> Iterator[pa.RecordBatch]:
            done = 0
            for batch in results:
                reporter.progress(done := done + batch.num_rows, total, what)
                yield batch

        batches = reported()
        for first in batches:
            path = self.folder / f"{uuid.uuid4().hex}.arrow"
            write_batches(path, self.schema, [_segment(chain([first], batches))])
            self.tables.append(map_table(path))

    def gather(self, columns: list[str] | None = None) -> Gather:
        return Gather(pa.concat_tables(self.tables).select(columns or self.schema.names))


def _segment(batches: Iterator[pa.RecordBatch]) -> pa.RecordBatch:
    held, size, deadline = [], 0, time.monotonic() + SEGMENT_SECONDS
    for batch in batches:
        held.append(batch)
        if (size := size + batch.nbytes) > SEGMENT_BYTES or time.monotonic() > deadline:
            break
    return pa.concat_batches(held)
