"""The recipes folder."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.recipe.load import RecipeFile, load_recipe, recipe_name

ADHOC = "adhoc"
STUDIES = "scaling_studies"
SUFFIXES = (".yaml", ".yml")


@dataclass(frozen=True)
class BrokenRecipe:
    name: str
    error: str


def recipe_paths(folder: Path) -> list[Path]:
    return sorted(
        path
        for path in folder.glob("*")
        if path.suffix.lower() in SUFFIXES and not path.name.startswith(".")
    )


def read_catalog(
    folder: Path, only: Collection[str] | None = None
) -> list[RecipeFile | BrokenRecipe]:
    """Every recipe, or `only` those named. A broken one leaves the others working."""
    catalog: list[RecipeFile | BrokenRecipe] = []
    for name, paths in _by_name(folder).items():
        if only is not None and name not in only:
            continue
        try:
            catalog.append(load_recipe(_only(name, paths)))
        except UsageError as error:
            catalog.append(BrokenRecipe(name, str(error)))
    return catalog


def find_recipe(argument: str, folder: Path) -> Path:
    """The file that a command's RECIPE argument means: a path, or a name in the folder."""
    path, named = Path(argument).expanduser(), _by_name(folder)
    name = name_of(path)
    if path.is_file():
        if is_listed(path, folder):
            _only(name, named[name])
        return path
    if path.name == argument and name in named:
        return _only(name, named[name])
    known = f" Recipes in {folder}: {', '.join(named)}." if named else ""
    raise UsageError(f"{argument}: no such recipe file.{known}")


def is_listed(path: Path, folder: Path) -> bool:
    """Whether this recipe has its own group of assets, or runs under `adhoc/`."""
    return path.parent.resolve() / path.name in recipe_paths(folder)


def name_of(path: Path) -> str:
    """The recipe that a path or a bare name means. `qwen3-1.5b` has no suffix to cut."""
    return recipe_name(
        path.stem if path.suffix.lower() in SUFFIXES or path.is_file() else path.name
    )


def require_unreserved(name: str, path: Path) -> None:
    if name in (ADHOC, STUDIES):
        raise UsageError(f"{path}: the name {name} is reserved. Rename the file.")


def _by_name(folder: Path) -> dict[str, list[Path]]:
    named = defaultdict(list)
    for path in recipe_paths(folder):
        named[recipe_name(path.stem)].append(path)
    return dict(named)


def _only(name: str, paths: list[Path]) -> Path:
    """Refuses a name that is reserved, or that several files have."""
    require_unreserved(name, paths[0])
    if len(paths) > 1:
        files = " and ".join(str(path) for path in paths)
        raise UsageError(f"{files} would both be called {name}. Rename one.")
    return paths[0]
