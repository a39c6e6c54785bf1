"""`xtrain gc --purge-excluded`, but for Dagster's own records."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from xtrain_dagster.base.files import write_atomically
from xtrain_dagster.base.home import Home
from xtrain_dagster.pipeline.erasure.releases import erase_from_releases
from xtrain_dagster.pipeline.erasure.replies import ReplyEraser
from xtrain_dagster.pipeline.erasure.rows import holders_of, stored_ids, taught_ids
from xtrain_dagster.pipeline.erasure.texts import Eraser
from xtrain_dagster.pipeline.erasure.traffic import all_traffic, learn_completions
from xtrain_dagster.pipeline.graph import STAGES
from xtrain_dagster.recipe.load import RecipeFile
from xtrain_dagster.releases.release import ACCEPTED
from xtrain_dagster.stages.asking.stored_replies import erase_replies
from xtrain_dagster.stages.data.arrow_files import write_batches
from xtrain_dagster.stages.data.asked_rows import excluded_asked
from xtrain_dagster.stages.data.eval_sets.accepted import Accepted
from xtrain_dagster.stages.data.eval_sets.excluded_items import not_excluded
from xtrain_dagster.stages.data.eval_sets.items import ITEMS, Item, read_items
from xtrain_dagster.stages.data.exclude_file import read_exclusions
from xtrain_dagster.stages.data.excluded_hashes import Excluded, Exclusions
from xtrain_dagster.stages.data.excluded_rows import TEMPLATE_SAMPLE
from xtrain_dagster.stages.data.quotes import Quotes, openings_of, turns_of
from xtrain_dagster.stages.data.row import Row
from xtrain_dagster.stages.data.stages import SOURCE_ROWS
from xtrain_dagster.stages.evaluate.stages import EVAL_ITEMS, PROBES, REPLIES, SCORES
from xtrain_dagster.stages.generate.stages import WRITTEN_ROWS
from xtrain_dagster.store.entry import MANIFEST
from xtrain_dagster.store.store import Store

QUOTING_KINDS = (*(stage.name for stage in STAGES if stage.quotes_rows), SCORES, PROBES)
NOTES = ("recipes/*/", "outbox/", "logs/", "logs/*/", "jobs/*/artifacts/evaluation/")


@dataclass(frozen=True)
class Purge:
    rows: int
    """The excluded rows of which the store held something, or else the requests that had one."""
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
    for each in (traffic := all_traffic(home)):
        learn_completions(each, lists, keep=not dry_run)
    ids = stored_ids(store, lists, keep=not dry_run)
    ids = ids.union(*(each.find(lists, store) for each in traffic))
    prompts = set[int]()
    for asked, their_prompts in map(excluded_asked, lists):
        ids |= asked
        prompts |= their_prompts
    held, paths, caches = holders_of(store, ids)
    if (items := _learn_from_tests(home, lists)) or held:
        # These go by a hash of the prompt's tokens, so whose they are cannot be told.
        paths.update(path.parent for path in store.root.glob(f"{SCORES}/*/{REPLIES}"))
    eraser = Eraser(lists, frozenset(ids | items))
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
    rewrite = ReplyEraser(eraser, prompts, taught_ids(store)).rewrite
    replies = erase_replies(home, rewrite, dry_run=dry_run)
    if not dry_run:
        for path, table in caches.items():
            write_batches(path, table.schema, table.to_batches())
        for path, content in notes.items():
            write_atomically(path, content)
        # Parsed rows go last: should this be cut short, they tell the next try whose rows to find.
        kinds = {"parsed", SOURCE_ROWS.name, WRITTEN_ROWS.name}
        parsed = {path for path in paths if kinds & {*path.parts[-3:]}}
        for path in (*(paths - parsed), *parsed):
            _remove(path)
    # After those, for the same reason.
    served = [path for each in traffic for path in each.erase(eraser.quotes, dry_run=dry_run)]
    places = (*sorted(paths), *caches, *notes, *released, *replies, *served)
    return Purge(len(held) or sum(len(each.gone) for each in traffic), places, eraser.quotes)


def _learn_from_tests(home: Home, lists: Sequence[Exclusions]) -> set[str]:
    """An item of a suite's file may never have been a row of the data. Gives those rows' ids."""
    found = set[str]()
    groups: list[list[Item]] = []
    for path in home.store.glob(f"{EVAL_ITEMS.name}/*/{ITEMS}"):
        with suppress(ValueError):
            groups += read_items(path.parent).values()
    for path in home.releases.glob(f"*/*/reports/*/{ACCEPTED}"):
        with suppress(ValueError):
            groups += [[*test.items] for test in Accepted.read(path).tests]

    def as_row(item: Item) -> Row:
        turns = (*item.messages, *([item.reply] if item.reply else []))
        return Row(item.row_id, "conversation", turns, text="" if turns else item.text)

    for exclusions, items in product(lists, groups):
        kept = {*map(id, not_excluded(items, exclusions))}
        if gone := [as_row(item) for item in items if id(item) not in kept]:
            sample = map(as_row, items[:TEMPLATE_SAMPLE])
            others = [text for row in sample for text, _ in turns_of(row)]
            openings = frozenset(each for row in gone for each in openings_of(row, others))
            exclusions.learn(min(exclusions.known), Excluded(openings=openings), keep=False)
            found.update(row.id for row in gone)
    return found


def _remove(path: Path) -> None:
    if path.is_dir():
        (path / MANIFEST).unlink(missing_ok=True)  # From here on the entry counts as absent.
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
