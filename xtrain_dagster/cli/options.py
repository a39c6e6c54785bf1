"""Arguments that several commands take."""

from typing import TYPE_CHECKING, Annotated

import typer

from xtrain_dagster.base.home import recipes_folder

if TYPE_CHECKING:
    from xtrain_dagster.recipe.catalog import BrokenRecipe
    from xtrain_dagster.recipe.load import RecipeFile


def _recipes(incomplete: str) -> list[str]:
    from xtrain_dagster.recipe.catalog import recipe_paths

    return [
        path.stem for path in recipe_paths(recipes_folder()) if path.stem.startswith(incomplete)
    ]


def stage_names(incomplete: str) -> list[str]:
    from xtrain_dagster.pipeline.graph import STAGES

    return [stage.name for stage in STAGES.assets if stage.name.startswith(incomplete)]


RecipeArgument = Annotated[
    str,
    typer.Argument(
        metavar="RECIPE",
        help="A YAML file, or a name in the recipes folder.",
        autocompletion=_recipes,
    ),
]
SomeRecipes = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[RECIPE]...",
        help="The default is all in the recipes folder.",
        autocompletion=_recipes,
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
Set = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="a.b=value", help="Change a recipe field, for this run only."),
]
To = Annotated[
    str | None,
    typer.Option(metavar="STAGE", help="Stop after this stage.", autocompletion=stage_names),
]
Force = Annotated[
    list[str] | None,
    typer.Option(
        metavar="STAGE", help="Build this stage even if it is stored.", autocompletion=stage_names
    ),
]
AllowCode = Annotated[
    bool,
    typer.Option("--allow-code-execution", help="Let tasks run code that the model writes."),
]
BehindProxy = Annotated[
    bool,
    typer.Option("--behind-proxy", help="A proxy checks who calls, so no secret is needed."),
]


def open_catalog(recipes: list[str] | None) -> "list[RecipeFile | BrokenRecipe]":
    from xtrain_dagster.recipe.catalog import read_catalog

    return [*map(open_recipe, recipes)] if recipes else read_catalog(recipes_folder())


def open_recipe(recipe: str, assignments: list[str] | None = None) -> "RecipeFile":
    from xtrain_dagster.recipe.catalog import find_recipe
    from xtrain_dagster.recipe.load import load_recipe
    from xtrain_dagster.recipe.overrides import parse_assignments

    return load_recipe(find_recipe(recipe, recipes_folder()), parse_assignments(assignments or []))
