"""What is set aside in the data as it is now. Found in a process of its own, like waiting rows."""

import contextlib
import sys
from pathlib import Path

from pydantic import TypeAdapter

from xtrain_dagster.base.device import Device
from xtrain_dagster.base.home import Home
from xtrain_dagster.base.processes import output_of, python_module
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.pipeline.automation.attempt import Attempts
from xtrain_dagster.pipeline.automation.waiting import TIMEOUT_SECONDS
from xtrain_dagster.recipe.load import RecipeFile, load_recipe
from xtrain_dagster.stages.data.quarantine.record import read_entries
from xtrain_dagster.stages.data.quarantine.wording import QuarantinedFile, described
from xtrain_dagster.stages.data.sources.pinned import SourcePins
from xtrain_dagster.stages.data.stages import SOURCE_ROWS
from xtrain_dagster.store.store import Store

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


def left_out_of(pins: SourcePins, file: RecipeFile, home: Home) -> tuple[QuarantinedFile, ...]:
    from xtrain_dagster.stages.data_check.quarantine.listing import (
        rows_left_out,
    )  # It loads pyarrow.

    left_out = [*pins.quarantine.unread, *rows_left_out(pins, file.name, home)]
    return tuple(described(left_out, read_entries(home, file.name), file.name))


def _look(file: RecipeFile, home: Home) -> tuple[QuarantinedFile, ...]:
    invocation = Invocation(file, home, Store(home.store), Device(kind="cpu", name="any"))
    return left_out_of(SOURCE_ROWS.pin(invocation), file, home)


if __name__ == "__main__":
    recipe, root = sys.argv[1:]
    with contextlib.redirect_stdout(sys.stderr):  # A user's transform may print.
        found = _look(load_recipe(Path(recipe)), Home(Path(root)))
    print(LISTING.dump_json(found).decode())
