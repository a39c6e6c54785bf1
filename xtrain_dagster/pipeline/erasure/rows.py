"""Erasing rows from the data stages and their caches. What goes is built again without them."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from xtrain_dagster.stages.data.arrow_files import readable_tables
from xtrain_dagster.stages.data.excluded_hashes import Exclusions
from xtrain_dagster.stages.data.excluded_rows import excluded_rows, stored_tables
from xtrain_dagster.stages.data.stages import DATASET_SHARDS, TOKEN_SHARDS
from xtrain_dagster.stages.data.written import UNANSWERED, UNWRITTEN
from xtrain_dagster.stages.scaling.stages import SEQUENCES
from xtrain_dagster.store.store import Store

ROW_CACHES = ("signatures", "embeddings", "tokens")


def stored_ids(store: Store, lists: Sequence[Exclusions], *, keep: bool) -> set[str]:
    """Of every excluded row that the store has, or once had."""
    groups: defaultdict[Path, list[pa.Table]] = defaultdict(list)
    for path, table in stored_tables(store):
        groups[path.parent].append(table)
    tables, ids = [pa.concat_tables(group) for group in groups.values()], set[str]()
    # Twice, because what one entry teaches may be needed for an earlier one.
    for table, exclusions in product([*tables, *tables], lists):
        found = excluded_rows(table, exclusions, keep=keep, is_all=False)
        positions = pa.array([*found], pa.int64())
        ids.update(table["id"].take(positions).to_pylist())
    return ids.union(*(each.by_id() | each.by_copy() for each in lists))


def taught_ids(store: Store) -> set[str]:
    """Of the prompts and passages that a teacher is given."""
    ids = set[str]()
    for _, table in stored_tables(store):
        ids.update(table["made_from"].drop_null().to_pylist())
        ids.update(table["id"].filter(pc.equal(table["reason"], UNANSWERED)).to_pylist())
    return ids


def holders_of(store: Store, rows: set[str]) -> tuple[set[str], set[Path], dict[Path, pa.Table]]:
    """The rows that are held, what has to go for them, and the caches as they are without them."""
    cache, ids, held = store.root / "cache", pa.array(rows, pa.string()), set[str]()

    def holds(table: pa.Table) -> bool:
        found = table["id"].filter(pc.is_in(table["id"], ids)).to_pylist()
        held.update(found)
        return bool(found)

    to_remove = {
        path if path.is_relative_to(cache) else path.parent
        for path, table in stored_tables(store)
        if holds(table.select(["id"]).filter(_has_text(table)))
    }
    for stage in (DATASET_SHARDS, TOKEN_SHARDS, SEQUENCES):
        for path in store.root.glob(f"{stage.name}/*/*.parquet"):
            # The page beside dropped.parquet quotes dropped rows, but never excluded ones.
            listed = pc.field("reason") != "excluded" if path.stem == "dropped" else None
            with suppress(pa.ArrowInvalid):
                if holds(pq.read_table(path, columns=["id"], filters=listed)):
                    to_remove.add(path.parent)
    segments = [path for name in ROW_CACHES for path in cache.glob(f"{name}/*/*.arrow")]
    rest = {
        path: table.filter(pc.invert(pc.is_in(table["id"], ids)))
        for path, table in readable_tables(segments)
        if holds(table)
    }
    if held:  # These go by a hash of a part of the text, so whose they are cannot be told.
        to_remove.update(cache.glob("part-embeddings/*/*.arrow"))
    return held, to_remove, rest


def _has_text(table: pa.Table) -> pa.ChunkedArray:
    """Why nothing was written may quote the teacher."""
    return pc.or_kleene(table["row"].is_valid(), pc.equal(table["reason"], UNWRITTEN))
