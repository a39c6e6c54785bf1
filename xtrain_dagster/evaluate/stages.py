"""The `eval_items`, `baseline_report` and `eval_report` stages."""

from pydantic import JsonValue

from xtrain_dagster.evaluate.pins import pin_items, pin_scoring
from xtrain_dagster.pipeline.stage import Placement, Stage
from xtrain_dagster.recipe.schema import Recipe
from xtrain_dagster.releases.release import Reference
from xtrain_dagster.serve.released import read_bundle

SCORING = (
    "eval.max_new_tokens",
    "data.labels",
    "model.chat_template",
    "model.chat_template_kwargs",
)
THRESHOLDS = (
    "eval.regression.threshold_pct",
    "eval.regression.release_threshold_pct",
    "eval.regression.per_task",
)


def _scoring_placement(recipe: Recipe) -> Placement:
    validates = recipe.data.eval_split or recipe.data.eval_path
    return "device" if recipe.eval.task_names or validates else "inline"


def as_rival(reference: Reference) -> JsonValue:
    """All of a release that decides how a candidate compares with it."""
    if reference.damage:
        return "damaged"
    return [
        reference.release.number,
        reference.release.weights,
        read_bundle(reference.folder).chat_template_kwargs,
        reference.test_digest,
        reference.new_test_reason,
    ]


EVAL_ITEMS = Stage(
    name="eval_items",
    description="Every question that the models will be asked, with its reference answer.",
    version=2,
    build="xtrain_dagster.evaluate.gather:build",
    pin=pin_items,
    reads=("eval.harness.fewshot", "eval.harness.limit", "data.columns", "data.system_prompt"),
    placement=lambda recipe: "worker" if recipe.eval.task_names else "inline",
    waits_for=("source_rows",),  # It finds what the entries of data.exclude stand for.
    internal=True,
)

BASELINE_REPORT = Stage(
    name="baseline_report",
    description="The baseline model's scores, item by item.",
    version=2,
    build="xtrain_dagster.evaluate.baseline:build",
    pin=pin_scoring,
    inputs=("eval_items", "dataset_shards"),
    reads=SCORING,
    placement=_scoring_placement,
)

EVAL_REPORT = Stage(
    name="eval_report",
    description="The candidate against the baseline, the live release and the champion.",
    version=2,
    build="xtrain_dagster.evaluate.judge:build",
    pin=pin_scoring,
    inputs=("checkpoint", "baseline_report", "eval_items", "dataset_shards"),
    reads=(*SCORING, *THRESHOLDS),
    placement=_scoring_placement,
    judges="checkpoint",
    waits_for=("source_rows", "data_check"),
    consults=("live", "champion"),
    takes_from=as_rival,
)
