"""The Dagster code location: one group of assets for each recipe in the recipes folder."""

import dagster as dg

from xtrain_dagster.assets.assembly import build_definitions
from xtrain_dagster.base.home import Home, recipes_folder
from xtrain_dagster.recipe.catalog import read_catalog

defs = build_definitions(read_catalog(recipes_folder()), Home.from_environment())


def without_automation() -> dg.Definitions:
    """What the daemon of `xtrain api` loads, so that it launches runs and ticks nothing."""
    return dg.Definitions(
        assets=defs.assets, jobs=defs.jobs, resources=defs.resources, executor=defs.executor
    )
