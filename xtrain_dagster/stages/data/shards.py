"""The Parquet files of `dataset_shards`: an `id`, and the `row` as JSON, in training order."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

import pyarrow as pa
import pyarrow.parquet as pq

from xtrain_dagster.stages.data.row import Row, load_row

Split = Literal["train", "eval", "test"]
"""Checkpoints are picked on `eval`. Only the gate sees `test`."""

DROPPED_FILE = "dropped.parquet"
FORMAT = {"xtrain.format": "1"}
SCHEMA = pa.schema({"id": pa.string(), "row": pa.large_string()}, metadata=FORMAT)


def shard_files(folder: Path, split: Split) -> list[Path]:
    return sorted(folder.glob(f"{split}-*.parquet"))


def read_groups(folder: Path, split: Split, columns: list[str] | None = None) -> Iterator[pa.Table]:
    for path in shard_files(folder, split):
        with pq.ParquetFile(path) as file:
            for group in range(file.num_row_groups):
                yield file.read_row_group(group, columns, use_threads=False)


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
