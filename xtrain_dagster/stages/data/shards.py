"""The Parquet files of `dataset_shards`: an `id`, and the `row` as JSON, in training order."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from xtrain_dagster.stages.data.row import Row, load_row

Split = Literal["train", "eval", "test"]
"""Checkpoints are picked on `eval`. Only the gate sees `test`."""

DROPPED_FILE = "dropped.parquet"
FORMAT = {"xtrain.format": "1"}
SCHEMA = pa.schema({"id": pa.string(), "row": pa.large_string()}, metadata=FORMAT)
MARKS = {
    "teacher": pa.string(),
    "made_from": pa.string(),
    "document": pa.string(),
    "passage_number": pa.int64(),
}
"""Null for a row of people's. The last two are null for a written answer too."""
MARKED_SCHEMA = pa.schema(
    {"id": pa.string(), "row": pa.large_string(), **MARKS, "passage": pa.large_string()},
    metadata={"xtrain.format": "2"},
)
"""Of data that has written rows. The shards of other data keep their bytes, and so their CIDs."""


def shard_files(folder: Path, split: Split) -> list[Path]:
    return sorted(folder.glob(f"{split}-*.parquet"))


def read_groups(folder: Path, split: Split, columns: list[str] | None = None) -> Iterator[pa.Table]:
    for path in shard_files(folder, split):
        with pq.ParquetFile(path) as file:
            for group in range(file.num_row_groups):
                yield file.read_row_group(group, columns, use_threads=False)


def read_marks(folder: Path, split: Split) -> pa.Table:
    """The `id` and the `MARKS` of the written rows."""
    schema = pa.schema({"id": pa.string(), **MARKS})
    tables = [
        pq.read_table(path, columns=schema.names, filters=pc.field("teacher").is_valid())
        for path in shard_files(folder, split)
        if "teacher" in pq.read_schema(path).names
    ]
    return pa.concat_tables([schema.empty_table(), *tables])


def rows_in(table: pa.Table) -> list[Row]:
    return [*map(load_row, table["id"].to_pylist(), table["row"].to_pylist())]


def read_split(folder: Path, split: Split) -> Iterator[Row]:
    for table in read_groups(folder, split):
        yield from rows_in(table)


def write_parquet(path: Path, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    with pq.ParquetWriter(path, schema, compression="zstd", write_statistics=False) as writer:
        for table in tables:
            if table.num_rows:
                writer.write_table(table)
