"""xtrain as a part of someone else's Dagster project: a Component, and a function."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

import dagster as dg
from pydantic import BaseModel, Field

from xtrain_dagster.assets.assembly import Catalog, HostProject, build_definitions
from xtrain_dagster.assets.caretaker import CARETAKER
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.home import Home, recipes_folder
from xtrain_dagster.recipe.catalog import name_of, read_catalog, recipe_paths

Key = dg.AssetKey | str


class RecipeComponent(dg.Component, dg.Model, dg.Resolvable):
    """The assets, job, schedule and sensors of an xtrain recipe, or of a folder of recipes."""

    path: str = Field(description="A recipe's file or a folder of them, relative to defs.yaml.")
    after: list[str] = Field(default=[], description="Your assets that write the recipes' data.")

    @classmethod
    def load(cls, attributes: BaseModel | None, context: dg.ComponentLoadContext) -> Self:
        """Make the path absolute, so that the project's other components can read it too."""
        component = super().load(attributes, context)
        path = context.path / Path(component.path).expanduser()
        return component.model_copy(update={"path": str(path)})

    def build_defs(self, context: dg.ComponentLoadContext) -> dg.Definitions:
        catalog = _read(Path(self.path))
        components = context.component_tree.get_all_components(of_type=RecipeComponent)
        paths = sorted(component.path for component in components) or [self.path]
        recipes = [recipe for path in paths for recipe in _read(Path(path))]
        name, count = Counter(recipe.name for recipe in recipes).most_common(1)[0]
        if count > 1:
            raise UsageError(f"{count} components hold a recipe called {name}. Keep one of them.")
        keys = [dg.AssetKey.from_user_string(key) for key in self.after]
        sensor = CARETAKER if self.path == paths[0] else f"{catalog[0].name}_{CARETAKER}"
        host = HostProject({recipe.name: keys for recipe in catalog}, recipes, sensor)
        return build_definitions(catalog, Home.from_environment(), adhoc=False, host=host)


def load_definitions(
    recipes: str | Path | None = None,
    *,
    after: Mapping[str, Key | Sequence[Key]] | None = None,
) -> dg.Definitions:
    """The assets, jobs, schedules and sensors of a recipes folder, for `dg.Definitions.merge`.

    `after` names, for a recipe, the assets of your own that write its data. The default of
    `recipes` is XTRAIN_RECIPES. State is kept in XTRAIN_HOME.
    """
    path = Path(recipes).expanduser() if recipes else recipes_folder()
    catalog = _read(path, but=None)
    upstream = {name_of(Path(name)): _keys(keys) for name, keys in (after or {}).items()}
    if unknown := set(upstream) - {recipe.name for recipe in catalog}:
        raise UsageError(f"after: {path} holds no recipe called {min(unknown)}.")
    host = HostProject(upstream, catalog)
    return build_definitions(catalog, Home.from_environment(), adhoc=False, host=host)


def _read(path: Path, but: str | None = "defs.yaml") -> Catalog:
    """The recipe in a file, or those in a folder. A component's own file may lie among them."""
    if path.is_dir():
        folder = path.resolve()
        files = [file for file in recipe_paths(folder) if file.name != but]
    else:
        folder = path.parent.resolve()
        files = [file for file in recipe_paths(folder) if file.name == path.name]
    if not files:
        problem = "holds no recipe" if path.exists() else "does not exist, so it holds no recipe"
        raise UsageError(f"{path} {problem}. Write one with: xtrain init DATA")
    return read_catalog(folder, only={name_of(file) for file in files})


def _keys(keys: Key | Sequence[Key]) -> list[dg.AssetKey]:
    listed = [keys] if isinstance(keys, Key) else keys
    return [dg.AssetKey.from_coercible(key) for key in listed]
