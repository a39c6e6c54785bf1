"""From recipes to Dagster definitions."""

from collections.abc import Mapping, Sequence

import dagster as dg

from xtrain_dagster.assets.automation import group_job, new_data_sensor, nightly_schedule
from xtrain_dagster.assets.caretaker import caretaker
from xtrain_dagster.assets.groups import adhoc_assets, broken_asset, recipe_assets
from xtrain_dagster.assets.scaling import scaling_assets, scaling_jobs
from xtrain_dagster.base.home import Home
from xtrain_dagster.core.model_names import parent_recipe
from xtrain_dagster.recipe.catalog import ADHOC, BrokenRecipe
from xtrain_dagster.recipe.load import RecipeFile
from xtrain_dagster.resources.monitor import Monitor
from xtrain_dagster.resources.publishers import Publishers
from xtrain_dagster.resources.run_options import RunOptions
from xtrain_dagster.resources.site import gpu_resource, launcher_resource
from xtrain_dagster.resources.store import StoreResource


def build_definitions(
    catalog: Sequence[RecipeFile | BrokenRecipe],
    home: Home,
    *,
    adhoc: bool = True,
    shared: bool = False,
    upstream: Mapping[str, Sequence[dg.AssetKey]] | None = None,
    resources: Mapping[str, object] | None = None,
) -> dg.Definitions:
    """`resources` replaces any of the resources by name.

    `shared`: they go into someone else's project, whose own runs and executor are left alone.
    `upstream` gives a recipe that project's assets to wait for.
    """
    assets = [*adhoc_assets(), *scaling_assets()] if adhoc else []
    jobs = [group_job(ADHOC)] if adhoc else []
    schedules, sensors = [], []
    files = {file.name: file for file in catalog if isinstance(file, RecipeFile)}
    catalog = list(catalog)
    for at, recipe in enumerate(catalog):
        if isinstance(recipe, BrokenRecipe):
            assets.append(broken_asset(recipe))
            continue
        try:
            before = (upstream or {}).get(recipe.name, ())
            group = recipe_assets(recipe, _ancestors(recipe, files), before)
            schedule, sensor = nightly_schedule(recipe), new_data_sensor(recipe)
        except dg.DagsterInvalidDefinitionError as error:
            broken = catalog[at] = BrokenRecipe(recipe.name, f"{recipe.path}: {error}")
            assets.append(broken_asset(broken))
            continue
        assets += group
        jobs.append(group_job(recipe.name))
        schedules.append(schedule)
        sensors.append(sensor)
    return dg.Definitions(
        assets=assets,
        jobs=[*jobs, *scaling_jobs()] if adhoc else jobs,
        schedules=schedules,
        sensors=[*sensors, caretaker(catalog, jobs, shared=shared)],
        resources={
            "gpu": gpu_resource(),
            "store": StoreResource(root=str(home.root)),
            "launcher": launcher_resource(),
            "launchpad": RunOptions(),
            "monitor": Monitor(),
            "publishers": Publishers(),
            **(resources or {}),
        },
        executor=None if shared else dg.in_process_executor,
    )


def _ancestors(file: RecipeFile, files: Mapping[str, RecipeFile]) -> list[str]:
    """The chain of recipes it starts from. A circle has no order, so it is drawn without edges."""
    chain = [file.name]
    while (parent := parent_recipe(files[chain[-1]].recipe.model.name)) in files:
        if parent is None or parent in chain:
            return []
        chain.append(parent)
    return chain[1:]
