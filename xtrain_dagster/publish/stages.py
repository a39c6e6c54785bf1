"""The `published_listing` stage."""

from xtrain_dagster.errors import UsageError
from xtrain_dagster.pipeline.launch import Launch
from xtrain_dagster.pipeline.stage import Pins, Stage
from xtrain_dagster.publish.destinations.table import publishers_of
from xtrain_dagster.publish.survey import hindrance_to
from xtrain_dagster.releases.decision import UNGATED
from xtrain_dagster.releases.renaming import require_own_line


def check_sending(launch: Launch) -> Pins:
    """Every problem at once, since each run that finds only the next one costs a wait."""
    recipe, problems = launch.recipe, []
    publishers = [] if hindrance_to(launch, None, None) else publishers_of(recipe)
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


def _pin(launch: Launch) -> Pins:
    require_own_line(launch.file, launch.home)
    return check_sending(launch)


PUBLISHED_LISTING = Stage(
    name="published_listing",
    description="A numbered release in the local registry, and each remote destination's answer.",
    version=1,
    build="xtrain_dagster.publish.listing:publish",
    pin=_pin,
    inputs=(
        "token_shards",
        "data_check",
        "checkpoint",
        "eval_report",
        "quantized_weights",
        "merged_weights",
        "serving_bundle",
        "receipt",
    ),
    reads=("publish",),
    stored=False,
)
