"""xtrain as a part of someone else's Dagster project."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import dagster as dg

from xtrain_dagster.assets.assembly import build_definitions
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.home import Home, recipes_folder
from xtrain_dagster.recipe.catalog import name_of, read_catalog

Key = dg.AssetKey | str


def load_definitions(
    recipes: str | Path | None = None,
    *,
    after: Mapping[str, Key | Sequence[Key]] | None = None,
) -> dg.Definitions:
    """The assets, jobs, schedules and sensors of a recipes folder, for `dg.Definitions.merge`.

    `after` names, for a recipe, the assets of your own that write its data. The default of
    `recipes` is XTRAIN_RECIPES. State is kept in XTRAIN_HOME.
    """
    folder = Path(recipes).expanduser().resolve() if recipes else recipes_folder()
    if not (catalog := read_catalog(folder)):
        raise UsageError(f"{folder} holds no recipe. Write one with: xtrain init DATA")
    upstream = {
        name_of(Path(recipe)): [*map(dg.AssetKey.from_coercible, _listed(keys))]
        for recipe, keys in (after or {}).items()
    }
    if unknown := set(upstream) - {recipe.name for recipe in catalog}:
        raise UsageError(f"after: {folder} holds no recipe called {min(unknown)}.")
    home = Home.from_environment()
    return build_definitions(catalog, home, adhoc=False, shared=True, upstream=upstream)


def _listed(keys: Key | Sequence[Key]) -> Sequence[Key]:
    return [keys] if isinstance(keys, Key) else keys
