"""Which schedules and sensors are on, and whether a daemon is there to tick them."""

from collections.abc import Sequence

import dagster as dg

from xtrain_dagster.assets.automation import schedule_name, sensor_name
from xtrain_dagster.base.home import Home
from xtrain_dagster.launching.daemon import beating_daemons, is_queue_daemon_up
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


def daemon_is_up(instance: dg.DagsterInstance) -> bool:
    """The daemon of `xtrain api` does not count, for it ticks nothing."""
    return bool(beating_daemons(instance)) and not is_queue_daemon_up(Home.from_environment())
