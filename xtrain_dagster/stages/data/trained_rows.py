"""The rows that a release's weights have seen, in its own training and in that of its parents."""

from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from xtrain_dagster.releases.release import TRAINED_ROWS, Reference
from xtrain_dagster.stages.data.row_table import RowTable
from xtrain_dagster.stages.data.shards import DROPPED_FILE, write_parquet
from xtrain_dagster.stages.data.split import SURPLUS
from xtrain_dagster.stages.data.stages import SOURCE_ROWS, DataInputs
from xtrain_dagster.stages.data.wording import answer_text, fingerprint
from xtrain_dagster.store.entry import Entry
from xtrain_dagster.store.store import Store

HASHES = ("key", "prompt", "origin", "answer")
SCHEMA = pa.schema(
    {"id": pa.string(), "file": pa.string(), **dict.fromkeys(HASHES, pa.int64())},
    {"xtrain.format": "2"},
)
"""`file` is null for a row that only a parent saw, and that had left the data before this one."""


def write_trained_rows(folder: Path, inputs: DataInputs, parent: Path | None) -> None:
    tables = [_described(_ids(inputs.token_shards.path), inputs.source_rows.path)]
    if parent:
        before = pq.read_table(parent / TRAINED_ROWS)
        before = before.filter(pc.invert(pc.is_in(before["id"], tables[0]["id"])))
        still = _described(before["id"].combine_chunks(), inputs.source_rows.path)
        for name in set(HASHES) & set(before.column_names):
            still = still.set_column(SCHEMA.get_field_index(name), name, before[name])
        tables.append(still)
    write_parquet(folder / TRAINED_ROWS, SCHEMA, tables)


def read_trained_rows(release: Reference, store: Store, today: Entry) -> pa.Table:
    return trained_rows_in(release.folder, release.release.entries[SOURCE_ROWS.name], store, today)


def trained_rows_in(release: Path, source_key: str, store: Store, today: Entry) -> pa.Table:
    """Format 1 has ids and files only. Its `source_rows` give the rest, or else today's do."""
    table = pq.read_table(release / TRAINED_ROWS)
    if "origin" in table.column_names:
        return table
    source = store.get(SOURCE_ROWS.name, source_key) or today
    described = _described(table["id"].combine_chunks(), source.path)
    if described["answer"].null_count:  # Its rows are of format 1 too, and have no such column.
        rows = RowTable(source.path)
        at = pc.index_in(table["id"], rows.table["id"].combine_chunks()).to_pylist()
        answers = [
            fingerprint(answer_text(rows.row(n))) if n is not None and rows.sizes[n] else None
            for n in at
        ]
        described = described.set_column(5, "answer", pa.array(answers, pa.int64()))
    return described.set_column(1, "file", table["file"])


def prompts_in(rows: pa.Table) -> set[int]:
    """Their hashes, before `data.transform` and after it."""
    return {*rows["prompt"].to_pylist(), *rows["origin"].to_pylist()}


def rows_that_left(release: Path, inputs: DataInputs) -> dict[str, str | None]:
    """The file of each row that the release saw and the data no longer stands for, by id."""
    path = inputs.dataset_shards.path / DROPPED_FILE
    dropped = pq.read_table(path, columns=["id", "reason", "detail"])
    # An exact copy has the id of its twin, whose own fate decides.
    is_repeat = pc.field("reason").isin(["near_duplicate", "semantic_duplicate"])
    spare = dropped.filter(is_repeat | pc.starts_with(pc.field("detail"), SURPLUS))
    standing = pa.concat_arrays([_ids(inputs.token_shards.path), spare["id"].combine_chunks()])
    seen = pq.read_table(release / TRAINED_ROWS)
    gone = seen.filter(pc.invert(pc.is_in(seen["id"], standing)))
    return dict(zip(gone["id"].to_pylist(), gone["file"].to_pylist(), strict=True))


def has_unseen_answers(release: Reference, store: Store, inputs: DataInputs) -> bool:
    """Whether one of today's training rows has an answer that the release never trained on."""
    seen = read_trained_rows(release, store, inputs.source_rows)["answer"]
    today = _described(_ids(inputs.token_shards.path), inputs.source_rows.path)["answer"]
    return bool(set(pc.unique(today).to_pylist()) - {None, *pc.unique(seen).to_pylist()})


def _ids(folder: Path) -> pa.Array:
    return pq.read_table(folder / TRAINED_ROWS, columns=["id"])["id"].combine_chunks()


def _described(ids: pa.Array, source_rows: Path) -> pa.Table:
    rows = RowTable(source_rows)
    files = pa.array([part.name for part in rows.parts]).take(rows.part_of)
    columns = {name: rows.table[name] for name in ("key", "prompt", "answer")}
    source = pa.table({"file": files, "origin": rows.origins, **columns})
    found = source.take(pc.index_in(ids, rows.table["id"].combine_chunks()))
    return pa.table([ids, *(found[name] for name in SCHEMA.names[1:])], schema=SCHEMA)
