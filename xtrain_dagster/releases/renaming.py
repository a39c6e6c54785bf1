"""A recipe under a new name, which would take a model's place with nothing to compare with."""

from contextlib import suppress
from pathlib import Path

from xtrain_dagster.base.errors import GateRefusedError, StageError
from xtrain_dagster.base.home import Home, recipes_folder
from xtrain_dagster.recipe.catalog import name_of, recipe_paths
from xtrain_dagster.recipe.load import RecipeFile
from xtrain_dagster.releases.receipt import read_receipt
from xtrain_dagster.releases.registry import Registry


def require_own_line(file: RecipeFile, home: Home) -> None:
    """Releases go by the file's name. A copy, whose original is still there, starts its own."""
    own, meta = home.releases / file.name, file.recipe.meta
    if Registry(own).snapshot().live:
        return
    present = {
        name_of(path) for f in (file.path.parent, recipes_folder()) for path in recipe_paths(f)
    }
    for other in sorted(home.releases.glob("*")):
        note = home.path_note(other.name)
        if other.name in present or (
            note.exists() and Path(note.read_text(encoding="utf-8")).exists()
        ):
            continue
        with suppress(StageError):
            theirs = read_receipt(other / "live").recipe["meta"]
            if (theirs["project"], theirs["run_name"]) == (meta.project, meta.run_name):
                raise GateRefusedError(
                    f"{file.path} would release {meta.run_name} without comparing it with the "
                    f"model of that name that {other.name} has live, whose recipe is gone. If it "
                    f"was renamed, move {other} to {own}.\n"
                    "For a new model, give it another meta.run_name."
                )
