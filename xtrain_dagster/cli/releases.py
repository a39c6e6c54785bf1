"""`xtrain releases`, `xtrain rollback` and `xtrain confirm`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from xtrain_dagster.base.home import Home, recipes_folder
from xtrain_dagster.cli.options import Json, RecipeArgument
from xtrain_dagster.cli.output import print_json, print_table, say

if TYPE_CHECKING:
    from xtrain_dagster.releases.registry import Registry

ReleaseNumber = Annotated[
    int | None, typer.Option("--release", help="Its number. The default is the live release.")
]


def registry_of(recipe: str) -> "Registry":
    """Found by name alone, so that a rollback works when the recipe is broken or gone."""
    from xtrain_dagster.recipe.catalog import find_recipe, name_of
    from xtrain_dagster.releases.registry import Registry

    registry = Registry.of(Home.from_environment(), name_of(Path(recipe)))
    if not registry.root.is_dir():
        find_recipe(recipe, recipes_folder())  # to refuse a misspelt name
    return registry


def release_folder(recipe: str, number: int | None) -> Path:
    registry = registry_of(recipe)
    return registry.folder(registry.usable(number).number)


def releases(recipe: RecipeArgument, as_json: Json = False) -> None:
    """List a recipe's releases with their scores.

    Example: xtrain releases demo
    """
    from xtrain_dagster.stages.evaluate.figures import release_scores

    registry = registry_of(recipe)
    snapshot = registry.inspect()
    problems = registry.problems(snapshot)
    states = {
        release.number: {
            "live": release == snapshot.live,
            "champion": release == snapshot.champion and not snapshot.lost_champion,
            "rolled_back": release.number in snapshot.state.rolled_back,
            "pruned": not snapshot.has_weights(release),
        }
        for release in snapshot.releases
    }
    if as_json:
        shown = {"created_at", "verdict", "scores", "override_reason", "weights"}
        listed = [
            {"release": release.number, "path": str(registry.folder(release.number))}
            | {"parent": release.training.parent}
            | states[release.number]
            | release.model_dump(mode="json", include=shown)
            for release in snapshot.releases
        ]
        damaged = [{"release": number, "problem": text} for number, text in problems.items()]
        print_json({"releases": listed, "damaged": damaged})
        return
    if not snapshot.releases and not problems:
        print(f"{registry.root.name} has no release yet.")
    elif snapshot.releases:
        scores = {r.number: release_scores(r, registry.folder(r.number)) for r in snapshot.releases}
        tasks = list(dict.fromkeys(task for each in scores.values() for task in each))
        rows = []
        for release in snapshot.releases:
            number, made = release.number, f"{release.created_at:%Y-%m-%d %H:%M}"
            state = ", ".join(name.replace("_", " ") for name, on in states[number].items() if on)
            verdict = "overridden" if release.override_reason else release.verdict
            rows.append([number, state, made, verdict, *(scores[number].get(t, "") for t in tasks)])
        print_table(["release", "state", "made (UTC)", "verdict", *tasks], rows)
    for number, problem in problems.items():
        say(f"Release {number}{' (live)' if number == snapshot.state.live else ''}: {problem}")


def rollback(
    recipe: RecipeArgument,
    to: Annotated[
        int | None, typer.Option(help="The default is the one before the live one.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Make an earlier release live at once. Running the same recipe again does not undo it.

    Example: xtrain rollback demo --to 3
    """
    from xtrain_dagster.store.store import Store

    registry = registry_of(recipe)
    choices = registry.inspect().before_live if to is None else []
    release = registry.roll_back(to, Store(Home.from_environment().store))
    for number in (each for each in choices if each > release.number):
        say(f"Release {number} is damaged, and was passed over.")
    if as_json:
        print_json({"recipe": registry.root.name, "ok": True, "release": release.number})
    else:
        print(f"Release {release.number} of {registry.root.name} is live.")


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
    log = DeliveryLog(Home.from_environment(), registry_of(recipe), number)
    log.confirm(destination, arrived=arrived)
    if as_json:
        print_json({"ok": True, "release": number, "destination": destination, "arrived": arrived})
    else:
        then = "counts as published at" if arrived else "goes with the next --send to"
        print(f"Release {number} {then} {destination}.")
