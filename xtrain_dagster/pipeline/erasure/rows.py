"""Erasing rows from the data stages and their caches. What goes is built again without them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from xtrain_dagster.stages.data.arrow_files import map_table, write_batches
from xtrain_dagster.stages.data.excluded_hashes import Exclusions
from xtrain_dagster.stages.data.excluded_rows import excluded_rows, stored_tables
from xtrain_dagster.stages.data.stages import DATASET_SHARDS, TOKEN_SHARDS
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
    for table, exclusions in [(table, each) for table in tables for each in lists] * 2:
        positions = pa.array([*excluded_rows(table, exclusions, keep=keep)], pa.int64())
        ids.update(table["id"].take(positions).to_pylist())
        ids.update(each for known in exclusions.known.values() for each in known.ids)
    return ids | {entry for each in lists for entry in each.known}


def holders_of(store: Store, rows: set[str]) -> tuple[set[str], set[Path], dict[Path, pa.Table]]:
    """The rows that are held, what has to go for them, and the caches as they are without them."""
    cache, ids, held = store.root / "cache", pa.array(rows, pa.string()), set[str]()

    def holds(table: pa.Table) -> bool:
        found = table["id"].filter(pc.is_in(table["id"], ids)).to_pylist()
        held.update(found)
        return bool(found)

    doomed = {
        path if path.is_relative_to(cache) else path.parent
        for path, table in stored_tables(store)
        if holds(table.select(["id"]).filter(table["row"].is_valid()))
    }
    for stage in (DATASET_SHARDS, TOKEN_SHARDS, SEQUENCES):
        for path in store.root.glob(f"{stage.name}/*/*.parquet"):
            # The page beside dropped.parquet quotes dropped rows, but never excluded ones.
            listed = pc.field("reason") != "excluded" if path.stem == "dropped" else None
            with suppress(pa.ArrowInvalid):
                if holds(pq.read_table(path, columns=["id"], filters=listed)):
                    doomed.add(path.parent)
    segments = [path for name in ROW_CACHES for path in cache.glob(f"{name}/*/*.arrow")]
    rest = {
        path: table.filter(pc.invert(pc.is_in(table["id"], ids)))
        for path, table in _readable(segments)
        if holds(table)
    }
    # These go by a hash of a part of the text, so whose they are cannot be told.
    doomed.update(cache.glob("part-embeddings/*/*.arrow") if held else ())
    return held, doomed, rest


def rewrite(caches: dict[Path, pa.Table]) -> None:
    for path, table in caches.items():
        write_batches(path, table.schema, table.to_batches())


def _readable(paths: list[Path]) -> Iterator[tuple[Path, pa.Table]]:
    for path in paths:
        with suppress(FileNotFoundError, pa.ArrowInvalid):
            yield path, map_table(path)
