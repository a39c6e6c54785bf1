"""What running jobs tell `xtrain gc`, so that it leaves what they need."""

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from xtrain_dagster.base.home import Home
from xtrain_dagster.base.record import Stored
from xtrain_dagster.core.model_names import parent_recipe, parent_recipes
from xtrain_dagster.pipeline.automation.attempt import Attempts
from xtrain_dagster.recipe.load import RecipeFile
from xtrain_dagster.store.store import Store

CLOCK_SLACK_SECONDS = 2
"""A file system's clock lags the process's by up to one of its ticks."""


class Hold(Stored):
    since: float
    recipes: tuple[str, ...]
    """Those whose releases it may read."""


def place_hold(file: RecipeFile, home: Home) -> None:
    """It counts for as long as the recipe's lock is held."""
    baseline = parent_recipe(file.recipe.eval.regression.baseline or "")
    _write_hold(home, file.name, *filter(None, [*parent_recipes(file.recipe), baseline]))


@contextmanager
def holding_store(home: Home, name: str) -> Iterator[None]:
    """A hold for work that is no recipe's. The name is this work's alone."""
    lock = Attempts(home, name).lock()
    with lock:
        _write_hold(home, name)
        try:
            yield
        finally:
            with Store(home.store).sweep_lock():
                shutil.rmtree(home.recipes / name)
                Path(lock.lock_file).unlink(missing_ok=True)


def active_holds(home: Home) -> list[Hold]:
    """Ask with the store's sweep lock held, so that none begins meanwhile."""
    paths = home.recipes.glob("*/hold.json")
    return [Hold.read(path) for path in paths if Attempts(home, path.parent.name).is_running()]


def _write_hold(home: Home, name: str, *parents: str) -> None:
    hold = Hold(since=time.time() - CLOCK_SLACK_SECONDS, recipes=(name, *parents))
    with Store(home.store).sweep_lock():
        hold.write(home.recipes / name / "hold.json")
