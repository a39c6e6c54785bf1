"""From recipes to Dagster definitions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import dagster as dg

from xtrain_dagster.assets.automation import group_job, new_data_sensor, nightly_schedule
from xtrain_dagster.assets.caretaker import CARETAKER, caretaker
from xtrain_dagster.assets.groups import ADHOC_PARTITIONS, broken_asset, recipe_assets
from xtrain_dagster.assets.predictions import (
    predictions_asset,
    predictions_job,
    predictions_sensor,
)
from xtrain_dagster.assets.scaling import corpus, experiment, fit, scaling_jobs
from xtrain_dagster.base.home import Home
from xtrain_dagster.core.model_names import circle_of, parent_recipes
from xtrain_dagster.pipeline.graph import STAGES
from xtrain_dagster.recipe.catalog import ADHOC, BrokenRecipe
from xtrain_dagster.recipe.load import RecipeFile
from xtrain_dagster.resources.monitor import Monitor
from xtrain_dagster.resources.publishers import Publishers
from xtrain_dagster.resources.run_options import RunOptions
from xtrain_dagster.resources.site import gpu_resource, launcher_resource
from xtrain_dagster.resources.store import StoreResource
from xtrain_dagster.resources.teacher import TeacherResource

Catalog = Sequence[RecipeFile | BrokenRecipe]


@dataclass(frozen=True)
class HostProject:
    """Someone else's Dagster project. Its own runs and its executor are left alone."""

    upstream: Mapping[str, Sequence[dg.AssetKey]]
    """For a recipe, the project's assets to wait for."""
    recipes: Catalog
    """All that the project has, in any of its components."""
    caretaker: str = CARETAKER


def build_definitions(
    catalog: Catalog,
    home: Home,
    *,
    adhoc: bool = True,
    unlisted: RecipeFile | None = None,
    host: HostProject | None = None,
    resources: Mapping[str, object] | None = None,
) -> dg.Definitions:
    """`resources` replaces any of the resources by name. `unlisted` is to run under `adhoc/`."""
    project = host or HostProject({}, catalog)
    assets = [*recipe_assets(None, ()), corpus, experiment, fit] if adhoc else []
    jobs = [group_job(ADHOC)] if adhoc else []
    if unlisted and unlisted.recipe.predict:
        assets.append(predictions_asset(unlisted, ADHOC_PARTITIONS))
    schedules, sensors, other_jobs = [], [], [*scaling_jobs()] if adhoc else []
    files = {file.name: file for file in project.recipes if isinstance(file, RecipeFile)}
    catalog = list(catalog)
    for at, recipe in enumerate(catalog):
        if isinstance(recipe, BrokenRecipe):
            assets.append(broken_asset(recipe))
            continue
        try:
            after = [*_parent_releases(recipe, files), *project.upstream.get(recipe.name, ())]
            group = recipe_assets(recipe, after)
            schedule, sensor = nightly_schedule(recipe), new_data_sensor(recipe)
        except dg.DagsterInvalidDefinitionError as error:
            broken = catalog[at] = BrokenRecipe(recipe.name, f"{recipe.path}: {error}")
            assets.append(broken_asset(broken))
            continue
        assets += group
        jobs.append(group_job(recipe.name))
        schedules.append(schedule)
        sensors.append(sensor)
        if recipe.recipe.predict:
            assets.append(predictions_asset(recipe))
            other_jobs.append(job := predictions_job(recipe))
            sensors.append(predictions_sensor(recipe, job.name))
    usual = _host_resources(home) if host else default_resources(home)
    return dg.Definitions(
        assets=assets,
        jobs=[*jobs, *other_jobs],
        schedules=schedules,
        sensors=[*sensors, caretaker(project.caretaker, catalog, jobs, shared=host is not None)],
        resources={**usual, **(resources or {})},
        executor=None if host else dg.in_process_executor,
    )


def default_resources(home: Home) -> dict[str, Any]:
    return {
        "gpu": gpu_resource(),
        "store": StoreResource(root=str(home.root)),
        "launcher": launcher_resource(),
        "launchpad": RunOptions(),
        "monitor": Monitor(),
        "publishers": Publishers(),
        "teacher": TeacherResource(),
    }


# Dagster merges two components' resources of one key only if they are the same object.
_host_resources = cache(default_resources)


def _parent_releases(file: RecipeFile, files: Mapping[str, RecipeFile]) -> list[dg.AssetKey]:
    """The last assets of the recipes whose releases it uses. A circle gets no edges."""
    recipes = {name: each.recipe for name, each in files.items()}
    return [
        dg.AssetKey([parent, STAGES.last.name])
        for parent in parent_recipes(file.recipe)
        if parent in files and not circle_of(file.name, parent, recipes.get)
    ]
