"""Where a recipe lies now. Its price and its settings of capture are no part of a release."""

from pathlib import Path

from xtrain_dagster.base.home import Home, recipes_folder
from xtrain_dagster.recipe.catalog import name_of, recipe_paths


def recipe_path(recipe: str, home: Home) -> Path | None:
    """`recipe` is the command's argument. None if it is gone."""
    given = Path(recipe).expanduser()
    listed = [path for path in recipe_paths(recipes_folder()) if name_of(path) == name_of(given)]
    noted = home.noted_path(name_of(given))
    return next((path for path in (given, *listed, noted) if path and path.is_file()), None)
