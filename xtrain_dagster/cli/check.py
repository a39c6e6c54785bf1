"""`xtrain check` and `xtrain schema`."""

from typing import TYPE_CHECKING

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.cli.options import Json, RecipeArgument, Set, open_recipe
from xtrain_dagster.cli.output import print_json, print_lines, say_each

if TYPE_CHECKING:
    from xtrain_dagster.recipe.load import RecipeFile
    from xtrain_dagster.recipe.schema import Recipe


def check(recipe: RecipeArgument, assignments: Set = None, as_json: Json = False) -> None:
    """Validate a recipe, with no network and no data. --json fills in the defaults.

    Example: xtrain check recipes/demo.yaml
    """
    from xtrain_dagster.base.redaction import without_secrets
    from xtrain_dagster.recipe.inputs import asked_models
    from xtrain_dagster.stages.train.backends.capabilities import unapplied, with_whole_groups
    from xtrain_dagster.stages.train.backends.checks import check_recipe

    file = open_recipe(recipe, assignments)
    try:
        check_recipe(file.recipe)
        on_feedback = _check_feedback(file) if file.recipe.data.reads_feedback else []
    except UsageError as error:
        raise UsageError(f"{recipe}: {error}") from None
    say_each("note", (*file.notices, *unapplied(file.recipe), *with_whole_groups(file.recipe)[1]))
    say_each("note", on_feedback)
    for field, spec in asked_models(file.recipe).items():
        if spec.url:
            say_each("note", [f"{field}: a run sends rows to {spec.host}."])
    if file.recipe.names_a_card:
        _note_absent_card(file.recipe)
    if as_json:
        print_json(without_secrets(file.recipe.model_dump(mode="json")))
    else:
        print_lines(f"{recipe} is valid.")


def _check_feedback(file: "RecipeFile") -> list[str]:
    from xtrain_dagster.base.home import Home
    from xtrain_dagster.stages.data.sources.feedback import check_use
    from xtrain_dagster.stages.data.sources.feedback_counts import feedback_sources
    from xtrain_dagster.stages.data.sources.served_recipe import uncaptured_notice

    notices: list[str] = []
    for field, _, served in feedback_sources(file, Home.from_environment()):
        notices += [*check_use(field, file.recipe), *uncaptured_notice(served, field, file)]
    return notices


def _note_absent_card(recipe: "Recipe") -> None:
    from xtrain_dagster.resources.site import gpu_resource

    gpu = gpu_resource()
    try:
        gpu.check(recipe, gpu.device_for(recipe))
    except UsageError as error:
        say_each("note", [f"A run would stop here. {error}"])


def schema() -> None:
    """Print the recipe's JSON Schema, with which editors complete and check a recipe.

    Example: xtrain schema > recipes/recipe.schema.json
    """
    from xtrain_dagster.recipe.json_schema import schema_text

    print(schema_text(), end="")
