"""The `eval_items`, `answering`, `baseline_report` and `eval_report` stages."""

import json

from pydantic import JsonValue

from xtrain_dagster.core.inputs import Awaited, Inputs
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.core.stage import Job, Pins, Placement, Stage
from xtrain_dagster.inference.answering import ANSWERING, Answering
from xtrain_dagster.personal_data.redaction import Redaction
from xtrain_dagster.recipe.schema import Recipe
from xtrain_dagster.releases.release import Reference
from xtrain_dagster.releases.released import read_bundle
from xtrain_dagster.stages.asking.pins import placement_of
from xtrain_dagster.stages.data.answer_schema import read_answer_schema
from xtrain_dagster.stages.evaluate.figures import BaselineMetrics, GateMetrics, ItemMetrics
from xtrain_dagster.stages.evaluate.judging.results import JudgeMetrics
from xtrain_dagster.stages.evaluate.pins import ScorePins, pin_items, pin_marking
from xtrain_dagster.store.entry import Entry

SCORES, PROBES = "scores", "probes"
"""The store's folders for what one model answered, which the gates share."""
REPLIES = "replies.json"
"""In one of the first: all that a model has replied, by a hash of each request."""
SCORING = (
    "eval.max_new_tokens",
    "data.labels",
    "model.chat_template",
    "model.chat_template_kwargs",
)
SCORING_LIBRARIES = (
    "xtrain_dagster.stages.evaluate.opening",
    "xtrain_dagster.stages.asking.in_process",
    "xtrain_dagster.stages.evaluate.suite_scores",
)
JUDGE_ESTIMATES = "xtrain_dagster.stages.evaluate.judge_estimates"
THRESHOLDS = (
    "eval.regression.threshold_pct",
    "eval.regression.release_threshold_pct",
    "eval.regression.per_task",
)


class ItemInputs(Inputs):
    source_rows: Awaited
    """It finds what the entries of data.exclude stand for."""


class AnsweringPins(Pins):
    answer_schema: dict[str, JsonValue] | None
    mixed_sources: int
    """Rows that move to data.mix may leave the shards as they were."""
    redaction: Redaction | None = None

    def content(self) -> dict[str, JsonValue]:
        # As text, because the order of its keys is the order of an answer's.
        schema = json.dumps(self.answer_schema)
        content: dict[str, JsonValue] = {
            "data.answer_schema": schema,
            "the sources of data.mix": self.mixed_sources,
        }
        if self.redaction:
            content["data.redact"] = self.redaction.model_dump(mode="json")
        return content


class AnsweringInputs(Inputs):
    dataset_shards: Entry
    source_rows: Awaited
    """It tells the recipe's own rows from those of data.mix."""


class ScoreInputs(Inputs):
    eval_items: Entry
    dataset_shards: Entry
    answering: Entry


class JudgeTestInputs(ScoreInputs):
    source_rows: Awaited
    """It tells the recipe's own rows from those of data.mix."""


class MarkingInputs(ScoreInputs):
    judge_test: Entry | None


class GateInputs(MarkingInputs):
    checkpoint: Entry
    baseline_report: Entry
    teacher_answers: Entry | None
    source_rows: Awaited
    data_check: Awaited


ScoreJob = Job[ScorePins, ScoreInputs]
GateJob = Job[ScorePins, GateInputs]


def read_answering(entry: Entry) -> Answering:
    return Answering.read(entry.path / ANSWERING)


def _pin_answering(invocation: Invocation) -> AnsweringPins:
    schema, mix = read_answer_schema(invocation.file), invocation.recipe.data.mix
    redaction = invocation.redaction
    return AnsweringPins(answer_schema=schema, mixed_sources=len(mix), redaction=redaction)


def _answering_placement(recipe: Recipe) -> Placement:
    """Finding the names in its system prompt takes a model."""
    data = recipe.data
    return "worker" if data.system_prompt and data.redact and data.redact.names else "inline"


def _scoring_placement(recipe: Recipe) -> Placement:
    return "device" if recipe.eval.task_names or recipe.data.has_validation else "inline"


def _gate_placement(recipe: Recipe) -> Placement:
    """With nothing to score, it may still have captured prompts to ask."""
    return "device" if recipe.serve.capture else _scoring_placement(recipe)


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
    build="xtrain_dagster.stages.evaluate.build_items:build",
    pin=pin_items,
    inputs=ItemInputs,
    metrics=ItemMetrics,
    reads=("eval.harness.fewshot", "eval.harness.limit", "data.columns", "data.system_prompt"),
    stale_after=("eval.suites", "eval.harness"),
    placement=lambda recipe: "worker" if recipe.eval.task_names else "inline",
    libraries=("xtrain_dagster.stages.evaluate.harness",),
    in_receipt=False,
    internal=True,
    quotes_rows=True,
)

ANSWERING_RULES = Stage(
    name="answering",
    description="The system prompt, labels and schema that the model is scored and served with.",
    version=1,
    build="xtrain_dagster.stages.evaluate.build_answering:build",
    pin=_pin_answering,
    inputs=AnsweringInputs,
    placement=_answering_placement,
    reads=("data.system_prompt", "data.labels", "eval.max_new_tokens"),
    stale_after=("data.answer_schema",),
    in_receipt=False,
    internal=True,
    quotes_rows=True,
)

JUDGE_TEST = Stage(
    name="judge_test",
    description="The judge tells right answers from planted wrong ones, and agrees with people.",
    version=1,
    build="xtrain_dagster.stages.evaluate.build_judge_test:build",
    pin=pin_marking,
    inputs=JudgeTestInputs,
    metrics=JudgeMetrics,
    reads=("eval.regression.per_task",),
    stale_after=tuple(f"eval.judge.{name}" for name in ("model", "url", "extra_body", "verdicts")),
    placement=lambda recipe: placement_of(recipe.eval.judge),
    all_cards=True,
    needs_torch=False,
    estimates=(f"{JUDGE_ESTIMATES}:of_test",),
    skip=lambda recipe: None if recipe.eval.judge else "eval.judge is not set.",
    optional=True,
    quotes_rows=True,
)

BASELINE_REPORT = Stage(
    name="baseline_report",
    description="The baseline model's scores, item by item.",
    version=3,
    build="xtrain_dagster.stages.evaluate.build_report:build_baseline",
    pin=pin_marking,
    inputs=MarkingInputs,
    estimates=(f"{JUDGE_ESTIMATES}:of_one_model",),
    metrics=BaselineMetrics,
    reads=SCORING,
    stale_after=("model.name", "model.revision", "eval.regression.baseline"),
    placement=_scoring_placement,
    all_cards=True,
    libraries=SCORING_LIBRARIES,
    quotes_rows=True,
)

EVAL_REPORT = Stage(
    name="eval_report",
    description="The candidate against the baseline, the live release and the champion.",
    version=4,
    build="xtrain_dagster.stages.evaluate.build_report:build",
    pin=pin_marking,
    inputs=GateInputs,
    estimates=(f"{JUDGE_ESTIMATES}:of_gate",),
    metrics=GateMetrics,
    reads=(*SCORING, *THRESHOLDS),
    placement=_gate_placement,
    all_cards=True,
    libraries=SCORING_LIBRARIES,
    judges="checkpoint",
    consults=("live", "champion"),
    takes_from=as_rival,
    quotes_rows=True,
)
