"""The rows that a release's weights have seen, in its own training and in that of its parents."""

from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from xtrain_dagster.releases.release import TRAINED_ROWS, Reference
from xtrain_dagster.stages.data.metrics import SourceMetrics
from xtrain_dagster.stages.data.parts import open_parts
from xtrain_dagster.stages.data.row_table import RowTable
from xtrain_dagster.stages.data.shards import DROPPED_FILE, MARKS, read_marks, write_parquet
from xtrain_dagster.stages.data.split import SURPLUS
from xtrain_dagster.stages.data.stages import SOURCE_ROWS, DataInputs
from xtrain_dagster.stages.data.verdicts import AGED_OUT, aged_out_rows, has_verdict
from xtrain_dagster.stages.data.wording import answer_text, fingerprint
from xtrain_dagster.store.entry import Entry
from xtrain_dagster.store.store import Store

HASHES = ("key", "prompt", "origin", "answer")
COLUMNS = {"id": pa.string(), "file": pa.string(), **dict.fromkeys(HASHES, pa.int64())}
SCHEMA = pa.schema(COLUMNS | MARKS, {"xtrain.format": "3"})
"""`file` is null for a row that only a parent saw, and that had left the data before this one."""


def write_trained_rows(folder: Path, inputs: DataInputs, parent: Path | None) -> None:
    own = _described(_ids(inputs.token_shards.path), inputs.source_rows.path)
    # From the shards, which have the one that was kept where a teacher repeats a person.
    marks = read_marks(inputs.dataset_shards.path, "train")
    tables = [_with(own, marks.take(pc.index_in(own["id"], marks["id"].combine_chunks())))]
    if parent:
        before = pq.read_table(parent / TRAINED_ROWS)
        before = before.filter(pc.invert(pc.is_in(before["id"], tables[0]["id"])))
        still = _described(before["id"].combine_chunks(), inputs.source_rows.path)
        tables.append(_with(still, before))
    write_parquet(folder / TRAINED_ROWS, SCHEMA, tables)


def count_written(folder: Path, inputs: DataInputs) -> tuple[int, Counter[str], Counter[str]]:
    """All the rows that were trained on. By teacher: today's written ones, and a parent's alone."""
    rows = pq.read_table(folder / TRAINED_ROWS, columns=["id", "teacher"])
    written = rows.drop_null()
    is_todays = pc.is_in(written["id"], _ids(inputs.token_shards.path))
    todays = Counter(written["teacher"].filter(is_todays).to_pylist())
    return rows.num_rows, todays, Counter(written["teacher"].to_pylist()) - todays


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
    """The file of each row that the release saw and the data no longer stands for, by id.

    Feedback that has only aged out has no file, like a row that left before that release.
    """
    path = inputs.dataset_shards.path / DROPPED_FILE
    dropped = pq.read_table(path, columns=["id", "reason", "detail"])
    # An exact copy has the id of its twin, whose own fate decides.
    is_repeat = pc.field("reason").isin(["near_duplicate", "semantic_duplicate"])
    spare = dropped.filter(is_repeat | pc.starts_with(pc.field("detail"), SURPLUS))
    standing = pa.concat_arrays([_ids(inputs.token_shards.path), spare["id"].combine_chunks()])
    seen = pq.read_table(release / TRAINED_ROWS)
    gone = seen.filter(pc.invert(pc.is_in(seen["id"], standing)))
    files = dict(zip(gone["id"].to_pylist(), gone["file"].to_pylist(), strict=True))
    if files and AGED_OUT in SourceMetrics.of(inputs.source_rows).dropped:
        files |= dict.fromkeys(files.keys() & _only_aged_out(inputs.source_rows.path))
    return files


def _only_aged_out(source_rows: Path) -> set[str]:
    """And not judged anew since, nor among today's rows, which may have lost it otherwise."""
    table = open_parts(source_rows)[1]
    is_aged = pc.field("reason") == AGED_OUT
    current = table.filter(~is_aged | pc.field("reason").is_null())
    is_judged = pc.field("prompt").isin(current["prompt"].filter(has_verdict(current)))
    aged = aged_out_rows(table.filter(~is_judged))
    return aged - set(current["id"].to_pylist())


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
    unmarked = (pa.nulls(len(ids), kind) for kind in MARKS.values())
    return pa.table([ids, *(found[name] for name in ("file", *HASHES)), *unmarked], schema=SCHEMA)


def _with(rows: pa.Table, known: pa.Table) -> pa.Table:
    """With the hashes and the marks that `known` has of the same rows."""
    for name in {*HASHES, *MARKS} & set(known.column_names):
        rows = rows.set_column(SCHEMA.get_field_index(name), name, known[name])
    return rows
