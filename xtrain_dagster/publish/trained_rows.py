"""The rows that a release's weights have seen, in its own training and in that of its parents."""

from collections.abc import Mapping
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from xtrain_dagster.data.arrow_files import map_table
from xtrain_dagster.data.parts import INDEX, Parts
from xtrain_dagster.data.shards import DROPPED_FILE, FORMAT, write_parquet
from xtrain_dagster.data.split import SURPLUS
from xtrain_dagster.releases.release import TRAINED_ROWS
from xtrain_dagster.store.entry import Entry

SCHEMA = pa.schema({"id": pa.string(), "file": pa.string()}, FORMAT)
"""`file` is null for a row that only a parent saw, and that had left the data before this one."""


def write_trained_rows(folder: Path, entries: Mapping[str, Entry], parent: Path | None) -> None:
    seen = _ids(entries["token_shards"].path)
    if parent:
        seen = pc.unique(pa.concat_arrays([seen, _ids(parent)]))
    source = _source_files(entries["source_rows"].path)
    files = source["file"].take(pc.index_in(seen, source["id"].combine_chunks()))
    write_parquet(folder / TRAINED_ROWS, SCHEMA, [pa.table([seen, files], schema=SCHEMA)])


def rows_that_left(release: Path, entries: Mapping[str, Entry]) -> dict[str, str | None]:
    """The file of each row that the release saw and the data no longer stands for, by id."""
    dropped = pq.read_table(
        entries["dataset_shards"].path / DROPPED_FILE,
        columns=["id", "reason", "detail"],
    )
    # An exact copy has the id of its twin, whose own fate decides.
    is_repeat = pc.field("reason").isin(["near_duplicate", "semantic_duplicate"])
    spare = dropped.filter(is_repeat | pc.starts_with(pc.field("detail"), SURPLUS))
    standing = pa.concat_arrays([_ids(entries["token_shards"].path), spare["id"].combine_chunks()])
    seen = pq.read_table(release / TRAINED_ROWS)
    gone = seen.filter(pc.invert(pc.is_in(seen["id"], standing)))
    return dict(zip(gone["id"].to_pylist(), gone["file"].to_pylist(), strict=True))


def _ids(folder: Path) -> pa.Array:
    return pq.read_table(folder / TRAINED_ROWS, columns=["id"])["id"].combine_chunks()


def _source_files(folder: Path) -> pa.Table:
    tables = []
    for part in Parts.read(folder / INDEX).parts:
        ids = map_table(folder / part.stored)["id"]
        tables.append(pa.table([ids, pa.repeat(part.name, len(ids))], schema=SCHEMA))
    return pa.concat_tables(tables)
