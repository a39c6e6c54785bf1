"""What running jobs tell `xtrain gc`, so that it leaves what they need."""

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from xtrain_dagster.base.home import Home
from xtrain_dagster.base.locks import is_held
from xtrain_dagster.base.record import Stored
from xtrain_dagster.core.model_names import parent_recipe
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
    recipe = file.recipe
    named = [
        parent_recipe(name or "") for name in (recipe.model.name, recipe.eval.regression.baseline)
    ]
    hold = Hold(since=time.time() - CLOCK_SLACK_SECONDS, recipes=(file.name, *filter(None, named)))
    with Store(home.store).sweep_lock():
        hold.write(home.recipes / file.name / "hold.json")


@contextmanager
def holding_store(home: Home, name: str) -> Iterator[None]:
    """A hold for work that is no recipe's. The name is this work's alone."""
    store, folder, lock = Store(home.store), home.recipes / name, Attempts(home, name).lock()
    with lock:
        with store.sweep_lock():
            hold = Hold(since=time.time() - CLOCK_SLACK_SECONDS, recipes=(name,))
            hold.write(folder / "hold.json")
        try:
            yield
        finally:
            with store.sweep_lock():
                shutil.rmtree(folder)
                Path(lock.lock_file).unlink(missing_ok=True)


def active_holds(home: Home) -> list[Hold]:
    """Ask with the store's sweep lock held, so that none begins meanwhile."""
    return [
        Hold.read(path)
        for path in home.recipes.glob("*/hold.json")
        if is_taken(Attempts(home, path.parent.name).lock())
    ]


def is_taken(lock: FileLock) -> bool:
    """Without making the lock's file, for which a full disk may have no room."""
    return Path(lock.lock_file).exists() and is_held(lock)
