"""The store entries that a recipe used last, which `plan` compares with and `gc` keeps."""

from collections.abc import Collection
from pathlib import Path

from xtrain_dagster.base.files import write_atomically
from xtrain_dagster.base.home import Home
from xtrain_dagster.store.entry import Entry
from xtrain_dagster.store.store import Store

USED, BEGUN = ".key", ".begun"


def note_used(home: Home, recipe: str, stage: str, key: str) -> None:
    write_atomically(_note(home, recipe, stage, USED), key)


def note_begun(home: Home, recipe: str, stage: str, key: str) -> None:
    write_atomically(_note(home, recipe, stage, BEGUN), key)


def last_entry(home: Home, recipe: str, stage: str) -> Entry | None:
    try:
        key = _note(home, recipe, stage, USED).read_text(encoding="utf-8")
    except FileNotFoundError:
        return None
    return Store(home.store).get(stage, key)


def in_use(home: Home, training: Collection[str]) -> list[tuple[str, str]]:
    """The kind and key of what every recipe used last, and of the `training` that it began."""
    used = _noted(home, USED)
    begun = [(stage, key) for stage, key in _noted(home, BEGUN) if stage in training]
    # A run may have been killed after its result was stored, and before that was noted.
    return [*used, *begun, *(("state", key) for _, key in begun)]


def recipes_run(home: Home) -> list[str]:
    return sorted({note.parent.name for note in home.recipes.glob(f"*/*{USED}")})


def let_go(home: Home, recipe: str) -> None:
    """For a job or trial that will not run again. Its entries would otherwise stay for ever."""
    for end in (USED, BEGUN):
        for note in (home.recipes / recipe).glob(f"*{end}"):
            note.unlink(missing_ok=True)


def _noted(home: Home, end: str) -> list[tuple[str, str]]:
    notes = home.recipes.glob(f"*/*{end}")
    return [(note.stem, note.read_text(encoding="utf-8")) for note in notes]


def _note(home: Home, recipe: str, stage: str, end: str) -> Path:
    return home.recipes / recipe / (stage + end)
