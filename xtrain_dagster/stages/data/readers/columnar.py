"""Parquet and Arrow. A record's line is its row number."""

import io
from collections.abc import Iterable
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from xtrain_dagster.stages.data.readers.record import Hints, Records, Written
from xtrain_dagster.stages.data.values import MAX_ROW_BYTES, too_large

BATCH_ROWS = 1024


def read_parquet(stream: io.BufferedReader, hints: Hints) -> Records:
    file = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
    hints.header_is(file.schema_arrow.names)
    widest, line = 1, 1
    for group in map(file.metadata.row_group, range(file.num_row_groups)):
        widest = max(widest, group.total_byte_size // max(group.num_rows, 1))
        # Statistics in the pages' headers count too, so leave the exact limit to each row.
        if widest > 4 * MAX_ROW_BYTES:
            raise too_large(line)
        line += group.num_rows
    size = min(BATCH_ROWS, max(1, MAX_ROW_BYTES // widest))
    yield from _records(file.iter_batches(size, use_threads=False), hints)


def read_arrow(stream: io.BufferedReader, hints: Hints) -> Records:
    if stream.peek(6).startswith(b"ARROW1"):
        file = pa.ipc.open_file(stream)
        yield from _records(map(file.get_batch, range(file.num_record_batches)), hints)
    else:
        yield from _records(pa.ipc.open_stream(stream), hints)


def without_nulls(record: dict[str, Any]) -> dict[str, Any]:
    """Columnar formats give every object the keys of all the others, as nulls."""
    return {name: _pruned(value) for name, value in record.items()}


def _pruned(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _pruned(each) for name, each in value.items() if each is not None}
    return [_pruned(each) for each in value] if isinstance(value, list) else value


def _records(batches: Iterable[pa.RecordBatch], hints: Hints) -> Records:
    line = 1
    for batch in batches:
        batch.validate(full=True)  # Arrow trusts a file's offsets, and crashes on damaged ones.
        for start in range(0, batch.num_rows, BATCH_ROWS):
            rows = batch.slice(start, BATCH_ROWS).to_pylist()
            if hints.keeps_all:
                schema = batch.schema
                rows = [Written(row, without_nulls(row), schema) for row in rows]
            else:
                rows = map(without_nulls, rows)
            yield from enumerate(rows, line + start)
        line += batch.num_rows
