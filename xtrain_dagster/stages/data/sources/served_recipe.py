"""Which recipe's feedback a source reads, and whether that recipe gathers any."""

from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.home import Home, recipes_folder
from xtrain_dagster.recipe.catalog import name_of, recipe_paths
from xtrain_dagster.recipe.data import Source
from xtrain_dagster.recipe.load import RecipeFile, load_recipe


def served_name(spec: Source, field: str, file: RecipeFile, home: Home) -> str:
    """`field` is the source's `feedback_of`."""
    name = name_of(Path(spec.feedback_of)) if spec.feedback_of else file.name
    if name == file.name:
        return name
    known = {*_paths(file, home), *(path.name for path in home.traffic.glob("*/"))}
    if name not in known:
        alike = get_close_matches(name, known, 1)
        hint = f"Did you mean {alike[0]}?" if alike else "Name the recipe that is served."
        raise UsageError(f"{field}: there is no recipe called {spec.feedback_of}. {hint}")
    return name


def uncaptured_notice(spec: Source, field: str, file: RecipeFile, home: Home) -> list[str]:
    name = served_name(spec, field, file, home)
    served = file if name == file.name else None
    if not served and (path := _paths(file, home).get(name)):
        with suppress(UsageError):  # Its own runs say what is wrong with it.
            served = load_recipe(path)
    if not served or served.recipe.serve.capture:
        return []
    return [
        f"{field.rpartition('.')[0]} reads feedback, and {name} captures nothing, so its server "
        f"takes none. Set serve.capture: true in {served.path.name}, unless all feedback comes "
        "from xtrain review."
    ]


def _paths(file: RecipeFile, home: Home) -> dict[str, Path]:
    noted = (home.noted_path(note.parent.name) for note in home.path_notes())
    beside = (*recipe_paths(recipes_folder()), *recipe_paths(file.path.parent))
    return {name_of(path): path for path in (*filter(None, noted), *beside)}
