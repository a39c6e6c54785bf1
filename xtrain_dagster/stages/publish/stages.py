"""The `published_listing` stage."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Literal

from xtrain_dagster.base.errors import GateRefusedError, StageError, UsageError
from xtrain_dagster.base.home import Home, recipes_folder
from xtrain_dagster.base.record import Record
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.core.stage import Pins, Stage
from xtrain_dagster.recipe.catalog import name_of, recipe_paths
from xtrain_dagster.recipe.load import RecipeFile
from xtrain_dagster.releases.decision import UNGATED
from xtrain_dagster.releases.receipt import read_receipt
from xtrain_dagster.releases.registry import Registry
from xtrain_dagster.stages.publish.destinations.table import publishers_of
from xtrain_dagster.stages.publish.survey import Standing, why_not_sent
from xtrain_dagster.stages.receipt.stages import ReleasedInputs
from xtrain_dagster.store.entry import Entry, Metrics


class PublishInputs(ReleasedInputs):
    token_shards: Entry
    data_check: Entry
    receipt: Entry


class LocalStanding(Record):
    status: Literal["published"] = "published"


class ListingMetrics(Metrics):
    release: int
    live: bool
    verdict: str
    destinations: dict[str, Standing | LocalStanding]
    sent: tuple[str, ...]

    def headline(self) -> str:
        return f"release {self.release}, {'live' if self.live else 'not live'}"


def check_sending(invocation: Invocation) -> None:
    """Every problem at once, since each run that finds only the next one costs a wait."""
    recipe, problems = invocation.recipe, []
    named = publishers_of(recipe) if recipe.publish.enabled else []
    publishers = [
        each for each in named if not (why_not_sent(invocation, None) or each.why_withheld(None))
    ]
    validates = recipe.train.is_supervised and recipe.data.has_validation
    if publishers and not (recipe.eval.task_names or validates):
        problems.append(
            f"Nothing would judge this model, and {UNGATED}. Add eval.suites, eval.harness.tasks "
            "or, for a supervised method, data.eval_split. Or run without --send and XTRAIN_SEND."
        )
    checks: list[Callable[[], None]] = [partial(each.check_recipe, invocation) for each in named]
    for check in checks + [each.check for each in publishers]:
        try:
            check()
        except UsageError as error:
            problems.append(str(error))
    if problems:
        raise UsageError("\n".join(dict.fromkeys(problems)))


def _refuse_renamed_recipe(file: RecipeFile, home: Home) -> None:
    """Under a new name, a recipe would replace a model with nothing to compare with.

    Releases go by the file's name. A copy, whose original is still there, starts its own.
    """
    own, meta = Registry.of(home, file.name), file.recipe.meta
    if own.snapshot().live:
        return
    paths = [*recipe_paths(file.path.parent), *recipe_paths(recipes_folder())]
    present = {name_of(path) for path in paths}
    for other in sorted(home.releases.glob("*")):
        noted = home.noted_path(other.name)
        if other.name in present or (noted and noted.exists()):
            continue
        with suppress(StageError):
            theirs = read_receipt(other / "live").recipe["meta"]
            if (theirs["project"], theirs["run_name"]) == (meta.project, meta.run_name):
                raise GateRefusedError(
                    f"{file.path} would release {meta.run_name} without comparing it with the "
                    f"model of that name that {other.name} has live, whose recipe is gone. If it "
                    f"was renamed, move {other} to {own.root}.\n"
                    "For a new model, give it another meta.run_name."
                )


def _pin(invocation: Invocation) -> Pins:
    _refuse_renamed_recipe(invocation.file, invocation.home)
    check_sending(invocation)
    return Pins()


PUBLISHED_LISTING = Stage(
    name="published_listing",
    description="A numbered release in the local registry, and each remote destination's answer.",
    version=1,
    build="xtrain_dagster.stages.publish.listing:publish",
    pin=_pin,
    inputs=PublishInputs,
    metrics=ListingMetrics,
    reads=("publish",),
    releases=True,
)
