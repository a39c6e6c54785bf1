"""The `published_listing` stage."""

from typing import Literal

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.record import Record
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.core.stage import Pins, Stage
from xtrain_dagster.releases.decision import UNGATED
from xtrain_dagster.releases.renaming import require_own_line
from xtrain_dagster.stages.publish.destinations.table import publishers_of
from xtrain_dagster.stages.publish.survey import Standing, hindrance_to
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


def check_sending(invocation: Invocation) -> Pins:
    """Every problem at once, since each run that finds only the next one costs a wait."""
    recipe, problems = invocation.recipe, []
    publishers = [] if hindrance_to(invocation, None, None) else publishers_of(recipe)
    publishers = [each for each in publishers if not each.why_withheld(None)]
    validates = recipe.train.is_supervised and (recipe.data.eval_split or recipe.data.eval_path)
    if publishers and not (recipe.eval.task_names or validates):
        problems.append(
            f"Nothing would judge this model, and {UNGATED}. Add eval.suites, eval.harness.tasks "
            "or, for a supervised method, data.eval_split. Or run without --send and XTRAIN_SEND."
        )
    for publisher in publishers:
        try:
            publisher.check()
        except UsageError as error:
            problems.append(str(error))
    if problems:
        raise UsageError("\n".join(dict.fromkeys(problems)))
    return Pins()


def _pin(invocation: Invocation) -> Pins:
    require_own_line(invocation.file, invocation.home)
    return check_sending(invocation)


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
