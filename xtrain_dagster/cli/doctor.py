"""`xtrain doctor`."""

from functools import partial

import typer

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.home import Home
from xtrain_dagster.cli.options import AllowCode, Json, SomeRecipes, open_catalog
from xtrain_dagster.cli.output import print_json, print_lines


def doctor(
    recipes: SomeRecipes = None, allow_code_execution: AllowCode = False, as_json: Json = False
) -> None:
    """Check devices, extras, disk and credentials, and whether each recipe could run here.

    Exits with 2 if the machine has a problem, or a recipe that is named, scheduled or watched.

    Example: xtrain doctor demo
    """
    from xtrain_dagster.apps.doctor import Diagnosis, check_machine, check_recipe
    from xtrain_dagster.recipe.catalog import BrokenRecipe
    from xtrain_dagster.resources.run_options import RunOptions
    from xtrain_dagster.resources.site import gpu_resource
    from xtrain_dagster.resources.store import StoreResource

    home, gpu = Home.from_environment(), gpu_resource()
    level, detail = gpu.describe()
    findings = [Diagnosis(subject="devices", level=level, detail=detail), *check_machine(home)]
    launchpad = RunOptions(allow_code_execution=allow_code_execution)
    for file in open_catalog(recipes):
        if isinstance(file, BrokenRecipe):
            findings.append(Diagnosis(subject=file.name, level="problem", detail=file.error))
            continue
        invocation = launchpad.invocation(file, StoreResource(root=str(home.root)), gpu)
        relied_on = recipes or file.recipe.automation.nightly or file.recipe.automation.on_new_data
        for each in check_recipe(invocation, partial(gpu.check, file.recipe, invocation.device)):
            is_minor = each.level == "problem" and not relied_on
            findings.append(each.model_copy(update={"level": "warning"}) if is_minor else each)
    ok = all(each.level != "problem" for each in findings)
    if as_json:
        print_json({"ok": ok, "checks": [each.model_dump() for each in findings]})
    else:
        print_lines(*(f"{each.level:8} {each.subject}: {each.detail}" for each in findings))
    raise typer.Exit(0 if ok else UsageError.exit_code)
