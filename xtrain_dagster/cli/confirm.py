"""`xtrain confirm`."""

from typing import Annotated

import typer

from xtrain_dagster.base.home import Home
from xtrain_dagster.cli.options import Json, RecipeArgument
from xtrain_dagster.cli.output import print_json
from xtrain_dagster.cli.releases import ReleaseNumber, registry_of, release_folder


def confirm(
    recipe: RecipeArgument,
    destination: Annotated[str, typer.Argument(help="mindx or agenticplace.")],
    arrived: Annotated[
        bool, typer.Option("--arrived/--lost", help="What you found at the destination.")
    ],
    release: ReleaseNumber = None,
    as_json: Json = False,
) -> None:
    """Say what became of a request that got no answer. A lost one goes with the next --send.

    Example: xtrain confirm demo agenticplace --lost
    """
    from xtrain_dagster.stages.publish.delivery_log import DeliveryLog

    number = int(release_folder(recipe, release).name)
    ledger = DeliveryLog(Home.from_environment(), registry_of(recipe), number)
    ledger.confirm(destination, arrived=arrived)
    if as_json:
        print_json({"ok": True, "release": number, "destination": destination, "arrived": arrived})
    else:
        then = "counts as published at" if arrived else "goes with the next --send to"
        print(f"Release {number} {then} {destination}.")
