"""`xtrain gc --purge-excluded`, but for Dagster's own records. What goes is built again."""

import shutil
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from xtrain_dagster.base.files import write_atomically
from xtrain_dagster.base.home import Home
from xtrain_dagster.pipeline.erasure.releases import erase_from_releases
from xtrain_dagster.pipeline.erasure.texts import Eraser
from xtrain_dagster.pipeline.graph import STAGES
from xtrain_dagster.recipe.load import RecipeFile
from xtrain_dagster.releases.release import ACCEPTED
from xtrain_dagster.stages.data.arrow_files import readable_tables, write_batches
from xtrain_dagster.stages.data.eval_sets.accepted import Accepted, not_excluded
from xtrain_dagster.stages.data.eval_sets.items import ITEMS, Item, read_items
from xtrain_dagster.stages.data.exclude_file import read_exclusions
from xtrain_dagster.stages.data.excluded_hashes import Excluded, Exclusions
from xtrain_dagster.stages.data.excluded_rows import TEMPLATE_SAMPLE, excluded_rows, stored_tables
from xtrain_dagster.stages.data.quotes import Quotes, openings_of, turns_of
from xtrain_dagster.stages.data.row import Row
from xtrain_dagster.stages.data.stages import DATASET_SHARDS, SOURCE_ROWS, TOKEN_SHARDS
from xtrain_dagster.stages.evaluate.stages import EVAL_ITEMS, PROBES, SCORES
from xtrain_dagster.stages.scaling.stages import SEQUENCES
from xtrain_dagster.store.entry import MANIFEST
from xtrain_dagster.store.store import Store

QUOTING_KINDS = (*(stage.name for stage in STAGES if stage.quotes_rows), SCORES, PROBES)
NOTES = ("recipes/*/", "outbox/", "logs/", "logs/*/", "jobs/*/artifacts/evaluation/")
ROW_CACHES = ("signatures", "embeddings", "tokens")


@dataclass(frozen=True)
class Purge:
    rows: int
    """The excluded rows of which the store held something."""
    paths: tuple[Path, ...]
    """The entries that were removed, and the files that were removed or rewritten."""
    quotes: Quotes


def purge_excluded(home: Home, files: Sequence[RecipeFile], *, dry_run: bool = False) -> Purge:
    """No run may be using the store meanwhile. One that is cut short is finished by the next."""
    store = Store(home.store)
    lists = [Exclusions.of(home, file.name, read_exclusions(file)) for file in files]
    lists = [each for each in lists if each.known]
    if not lists:
        return Purge(0, (), Quotes(()))
    held, paths, caches = _holders_of(store, _stored_ids(store, lists, keep=not dry_run))
    _learn_from_tests(home, lists)
    eraser = Eraser(lists)
    for kind in QUOTING_KINDS:
        paths.update(filter(eraser.from_folder, store.root.glob(f"{kind}/*/")))
    paths.update(store.root.glob("scratch/*/"), store.root.glob("trash/*/"))
    notes = {
        path: content
        for pattern in NOTES
        for folder in home.root.glob(pattern)
        for path, content in eraser.from_folder(folder).items()
    }
    released = [*erase_from_releases(home, eraser, dry_run=dry_run)]
    if not dry_run:
        for path, table in caches.items():
            write_batches(path, table.schema, table.to_batches())
        for path, content in notes.items():
            write_atomically(path, content)
        # Parsed rows go last: should this be cut short, they tell the next try whose rows to find.
        parsed = {path for path in paths if {"parsed", SOURCE_ROWS.name} & {*path.parts[-3:]}}
        for path in (*(paths - parsed), *parsed):
            _remove(path)
    return Purge(len(held), (*sorted(paths), *caches, *notes, *released), eraser.quotes)


def _learn_from_tests(home: Home, lists: Sequence[Exclusions]) -> None:
    """An item of a suite's file may never have been a row of the data."""
    groups: list[list[Item]] = []
    for path in home.store.glob(f"{EVAL_ITEMS.name}/*/{ITEMS}"):
        with suppress(ValueError):
            groups += read_items(path.parent).values()
    for path in home.releases.glob(f"*/*/reports/*/{ACCEPTED}"):
        with suppress(ValueError):
            groups += [[*test.items] for test in Accepted.read(path).tests]

    def as_row(item: Item) -> Row:
        turns = (*item.messages, *([item.reply] if item.reply else []))
        return Row(item.id, "conversation", turns, text="" if turns else item.text)

    for exclusions, items in product(lists, groups):
        kept = {*map(id, not_excluded(items, exclusions))}
        if gone := [as_row(item) for item in items if id(item) not in kept]:
            sample = map(as_row, items[:TEMPLATE_SAMPLE])
            others = [text for row in sample for text, _ in turns_of(row)]
            openings = frozenset(each for row in gone for each in openings_of(row, others))
            exclusions.learn(min(exclusions.known), Excluded(openings=openings), keep=False)


def _remove(path: Path) -> None:
    if path.is_dir():
        (path / MANIFEST).unlink(missing_ok=True)  # From here on the entry counts as absent.
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _stored_ids(store: Store, lists: Sequence[Exclusions], *, keep: bool) -> set[str]:
    """Of every excluded row that the store has, or once had."""
    groups: defaultdict[Path, list[pa.Table]] = defaultdict(list)
    for path, table in stored_tables(store):
        groups[path.parent].append(table)
    tables, ids = [pa.concat_tables(group) for group in groups.values()], set[str]()
    # Twice, because what one entry teaches may be needed for an earlier one.
    for table, exclusions in product([*tables, *tables], lists):
        positions = pa.array([*excluded_rows(table, exclusions, keep=keep)], pa.int64())
        ids.update(table["id"].take(positions).to_pylist())
    return ids.union(*(each.by_id() for each in lists))


def _holders_of(store: Store, rows: set[str]) -> tuple[set[str], set[Path], dict[Path, pa.Table]]:
    """The rows that are held, what has to go for them, and the caches as they are without them."""
    cache, ids, held = store.root / "cache", pa.array(rows, pa.string()), set[str]()

    def holds(table: pa.Table) -> bool:
        found = table["id"].filter(pc.is_in(table["id"], ids)).to_pylist()
        held.update(found)
        return bool(found)

    to_remove = {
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
