"""`xtrain gc --purge-excluded`, but for Dagster's own records."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from xtrain_dagster.data.excluded import Exclusions
from xtrain_dagster.data.exclusions import read_exclusions
from xtrain_dagster.data.quotes import Quotes
from xtrain_dagster.erasure.releases import erase_from_releases
from xtrain_dagster.erasure.rows import holders_of, rewrite, stored_ids
from xtrain_dagster.erasure.texts import Eraser
from xtrain_dagster.files import write_atomically
from xtrain_dagster.home import Home
from xtrain_dagster.recipe.load import RecipeFile
from xtrain_dagster.store.entry import MANIFEST
from xtrain_dagster.store.store import Store

QUOTING_KINDS = (
    "eval_items",
    "dataset_shards",
    "data_check",
    "scores",
    "probes",
    "baseline_report",
    "eval_report",
    "quantized_weights",
)
NOTES = ("recipes/*/", "outbox/", "logs/", "logs/*/", "jobs/*/artifacts/evaluation/")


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
    held, doomed, caches = holders_of(store, stored_ids(store, lists, keep=not dry_run))
    eraser = Eraser(lists)
    if not lists:
        return Purge(0, (), eraser.quotes)
    doomed |= {*_quoting_entries(store, eraser), *store.root.glob("scratch/*/")}
    doomed |= {*store.root.glob("trash/*/")}
    notes = {
        path: content
        for pattern in NOTES
        for folder in home.root.glob(pattern)
        for path, content in eraser.from_folder(folder).items()
    }
    released = [*erase_from_releases(home, eraser, dry_run=dry_run)]
    if not dry_run:
        rewrite(caches)
        for path, content in notes.items():
            write_atomically(path, content)
        # Parsed rows go last: should this be cut short, they tell the next try whose rows to find.
        for path in sorted(doomed, key=lambda p: bool({"parsed", "source_rows"} & {*p.parts[-3:]})):
            _remove(path)
    return Purge(len(held), (*sorted(doomed), *caches, *notes, *released), eraser.quotes)


def _quoting_entries(store: Store, eraser: Eraser) -> Iterator[Path]:
    for kind in QUOTING_KINDS:
        yield from filter(eraser.from_folder, store.root.glob(f"{kind}/*/"))


def _remove(path: Path) -> None:
    if path.is_dir():
        (path / MANIFEST).unlink(missing_ok=True)  # From here on the entry counts as absent.
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
