"""The store entries that a recipe used last, which `xtrain gc` keeps for it."""

from xtrain_dagster.home import Home
from xtrain_dagster.store.entry import Entry
from xtrain_dagster.store.store import Store


def last_entry(home: Home, recipe: str, stage: str) -> Entry | None:
    try:
        key = home.last_key(recipe, stage).read_text(encoding="utf-8")
    except FileNotFoundError:
        return None
    return Store(home.store).get(stage, key)


def in_use(home: Home) -> list[tuple[str, str]]:
    """The kind and key of what every recipe used last, and of the training that it began."""
    used = [(note.stem, note.read_text(encoding="utf-8")) for note in home.recipes.glob("*/*.key")]
    begun = [note.read_text(encoding="utf-8") for note in home.recipes.glob("*/checkpoint.begun")]
    # Its run may have been killed after the checkpoint was stored, and before that was noted.
    return used + [(kind, key) for key in begun for kind in ("state", "checkpoint")]


def recipes_run(home: Home) -> list[str]:
    return sorted(path.parent.name for path in home.recipes.glob("*/source_rows.key"))


def let_go(home: Home, recipe: str) -> None:
    """For a job or trial that will not run again. Its entries would otherwise stay for ever."""
    for pattern in ("*.key", "*.begun"):
        for note in (home.recipes / recipe).glob(pattern):
            note.unlink(missing_ok=True)
