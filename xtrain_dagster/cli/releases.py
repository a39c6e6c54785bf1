"""`xtrain releases`, `xtrain rollback` and `xtrain confirm`."""

import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.home import Home, recipes_folder
from xtrain_dagster.cli.options import Json, RecipeArgument, open_recipe
from xtrain_dagster.cli.output import finish, print_json, print_lines, print_table, say, say_each

if TYPE_CHECKING:
    from xtrain_dagster.recipe.schema import Recipe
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
        for release, entry in zip(snapshot.releases, listed, strict=True):
            if release.agreement_with:
                entry["agreement_with"] = release.agreement_with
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
    send: Annotated[
        bool | None,
        typer.Option(
            "--send/--no-send",
            help="Send it to the Hub too, or nowhere. By default only Ollama gets it.",
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Make an earlier release live at once. Running the same recipe again does not undo it.

    Example: xtrain rollback demo --to 3
    """
    from xtrain_dagster.stages.publish.following import failure_to_follow, follow_rollback
    from xtrain_dagster.stages.publish.publisher import Outgoing
    from xtrain_dagster.stages.publish.sender import Sender
    from xtrain_dagster.store.store import Store

    registry, home = registry_of(recipe), Home.from_environment()
    choices = registry.earlier_models(registry.inspect()) if to is None else []
    release = registry.roll_back(to, Store(home.store))
    for number in (each for each in choices if each > release.number):
        say(f"Release {number} is damaged, and was passed over.")
    if not as_json:
        print_lines(f"Release {release.number} of {registry.root.name} is live.")
    if send is None and os.environ.get("XTRAIN_SEND") == "1":
        send = True
    outgoing, settings = Outgoing.of(registry, release.number), _recipe_if_sound(recipe, home)
    done = follow_rollback(Sender(Spoken()), home, outgoing, settings, send=send)
    say_each("note", done.notices)
    for name, each in done.standings.items():
        if each.status == "published" and not as_json:
            print_lines(f"  {name}: {each.where or each.address}")
    standings = {name: each.model_dump(exclude_none=True) for name, each in done.standings.items()}
    facts = {"recipe": registry.root.name, "release": release.number, "destinations": standings}
    failure = failure_to_follow(done, release)
    finish(facts, [failure] if failure else [], as_json)


def _recipe_if_sound(recipe: str, home: Home) -> "Recipe | None":
    from xtrain_dagster.recipe.catalog import name_of

    for argument in filter(None, (recipe, home.noted_path(name_of(Path(recipe))))):
        with suppress(UsageError):
            return open_recipe(str(argument)).recipe
    return None


class Spoken:
    """A Reporter for a command that has no bars."""

    def log(self, message: str) -> None:
        say(message)

    def progress(self, done: int, total: int | None, note: str = "") -> None: ...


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
