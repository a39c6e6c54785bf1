"""Files that the recipe asks to have copied out of the store."""

from operator import attrgetter

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.files import write_atomically
from xtrain_dagster.recipe.schema import Recipe
from xtrain_dagster.store.entry import Entry


def write_copy(entry: Entry, recipe: Recipe, name: str, field: str) -> None:
    target = attrgetter(field)(recipe)
    try:
        write_atomically(target.expanduser(), (entry.path / name).read_bytes())
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or "it names no file"
        raise UsageError(f"{field}: cannot write {target}: {cause}.") from None
