"""Which schedules and sensors are on."""

from collections.abc import Sequence

import dagster as dg

from xtrain_dagster.assets.automation import schedule_name, sensor_name
from xtrain_dagster.recipe.catalog import BrokenRecipe
from xtrain_dagster.recipe.load import RecipeFile


def switches(
    instance: dg.DagsterInstance, catalog: Sequence[RecipeFile | BrokenRecipe]
) -> dict[str, dict[str, bool]]:
    """A switch that was flipped in the UI overrules the recipe's."""
    flipped = {
        state.instigator_name: state.status.value == "RUNNING"
        for state in instance.all_instigator_state()
        if state.status.value in ("RUNNING", "STOPPED")
    }
    found = {}
    for each in catalog:
        nightly = isinstance(each, RecipeFile) and each.recipe.automation.nightly
        watching = isinstance(each, RecipeFile) and each.recipe.automation.on_new_data
        found[each.name] = {
            "schedule_on": flipped.get(schedule_name(each.name), nightly),
            "sensor_on": flipped.get(sensor_name(each.name), watching),
        }
    return found
