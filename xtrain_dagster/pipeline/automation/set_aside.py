"""What is set aside in the data as it is now. Found in a process of its own, like waiting rows."""

import contextlib
import sys
from pathlib import Path

from pydantic import TypeAdapter

from xtrain_dagster.base.home import Home
from xtrain_dagster.base.processes import output_of, python_module
from xtrain_dagster.pipeline.automation.attempt import Attempts
from xtrain_dagster.pipeline.automation.waiting import TIMEOUT_SECONDS
from xtrain_dagster.recipe.load import RecipeFile, load_recipe
from xtrain_dagster.stages.data.quarantine.record import read_entries
from xtrain_dagster.stages.data.quarantine.wording import QuarantinedFile, described

LISTING = TypeAdapter(tuple[QuarantinedFile, ...])


def set_aside_now(file: RecipeFile, home: Home) -> tuple[QuarantinedFile, ...]:
    """As the last run left it, if the data cannot be read now, or not in time."""
    if not file.recipe.data.quarantine or not read_entries(home, file.name):
        return ()
    command = python_module(__name__, str(file.path), str(home.root))
    try:
        return LISTING.validate_json(output_of(command, TIMEOUT_SECONDS) or "")
    except ValueError:
        last = Attempts(home, file.name).read(whole=False)
        return last.quarantined if last else ()


def look(file: RecipeFile, home: Home) -> tuple[QuarantinedFile, ...]:
    from xtrain_dagster.stages.data.ingest import read_now  # It loads pyarrow.

    pins, read = read_now(file, home)
    left_out = [*pins.quarantine.unread, *(each for one in read for each in one.left_out)]
    return tuple(described(left_out, read_entries(home, file.name), file.name))


if __name__ == "__main__":
    recipe, root = sys.argv[1:]
    with contextlib.redirect_stdout(sys.stderr):  # A user's transform may print.
        found = look(load_recipe(Path(recipe)), Home(Path(root)))
    print(LISTING.dump_json(found).decode())
