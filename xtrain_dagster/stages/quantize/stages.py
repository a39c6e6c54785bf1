"""The `quantized_weights` and `merged_weights` stages. A recipe runs exactly one of them."""

from pydantic import JsonValue

from xtrain_dagster.base.numbers import file_size_text
from xtrain_dagster.core.inputs import Inputs
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.core.stage import Job, Pins, Stage
from xtrain_dagster.models.config import read_config
from xtrain_dagster.models.weights import MERGED_TYPE, Weights, keyed_dtype
from xtrain_dagster.recipe.schema import Recipe
from xtrain_dagster.stages.evaluate.figures import Export, GateMetrics
from xtrain_dagster.stages.evaluate.pins import ScorePins, pin_marking, scoring_dtype
from xtrain_dagster.stages.evaluate.stages import (
    JUDGE_ESTIMATES,
    SCORING,
    SCORING_LIBRARIES,
    THRESHOLDS,
    GateInputs,
    as_rival,
)
from xtrain_dagster.stages.quantize.checks import (
    check_merge_memory,
)
from xtrain_dagster.stages.quantize.table import CHECKS, LIBRARIES, quantizer_of
from xtrain_dagster.store.entry import Entry, Metrics


class MergePins(Pins):
    base: Weights
    dtype: str
    """The one that the gate scored in, so that the release is the very model that passed."""

    def content(self) -> dict[str, JsonValue]:
        return {MERGED_TYPE: keyed_dtype(self.dtype)}


class QuantizePins(ScorePins):
    export: dict[str, JsonValue]
    """What the quantizer's export depends on, outside the recipe."""

    def content(self) -> dict[str, JsonValue]:
        return super().content() | self.export


class QuantizeInputs(GateInputs):
    eval_report: Entry
    token_shards: Entry


class MergeInputs(Inputs):
    checkpoint: Entry
    eval_report: Entry


class ServedInputs(Inputs):
    """For a later stage that reads the served weights."""

    quantized_weights: Entry | None
    merged_weights: Entry | None

    @property
    def served(self) -> Entry:
        entry = self.quantized_weights or self.merged_weights
        assert entry is not None, "a recipe builds exactly one of the two"
        return entry


class MergedMetrics(Metrics):
    bytes: int
    dtype: str


class ExportMetrics(Export):
    calibration_rows: int
    weights_by_type: dict[str, int] = {}
    """Of a GGUF file."""
    template_defaults: dict[str, JsonValue] = {}
    """The chat template's own values of the variables that llama-server would set."""


class QuantizedMetrics(GateMetrics, ExportMetrics):
    quark_scheme: str | None = None

    def headline(self) -> str:
        return f"{self.scheme}, {file_size_text(self.bytes)}, {self.verdict}"


QuantizeJob = Job[QuantizePins, QuantizeInputs]


def _why_not_quantized(recipe: Recipe) -> str | None:
    if not recipe.quantize.enabled:
        return "quantize.enabled is false, so the release holds unquantized weights."
    if recipe.quantize.scheme == "none":
        return "quantize.scheme is none, so the release holds unquantized weights."
    return None


def _pin_quantized(invocation: Invocation) -> QuantizePins:
    export = CHECKS[quantizer_of(invocation.recipe.quantize)](invocation)
    return QuantizePins(**dict(pin_marking(invocation)), export=export)


def _pin_merged(invocation: Invocation) -> MergePins:
    base, dtype = invocation.base_model(), scoring_dtype(invocation)
    check_merge_memory(read_config(base), dtype)
    return MergePins(base=base, dtype=dtype)


EXPORT = "export"
"""The store's folder for quantized weights that have yet to be scored."""

QUANTIZED_WEIGHTS = Stage(
    name="quantized_weights",
    description="Merged and quantized weights, reloaded from disk and put through the gate.",
    version=4,
    build="xtrain_dagster.stages.quantize.quantized:build",
    pin=_pin_quantized,
    inputs=QuantizeInputs,
    metrics=QuantizedMetrics,
    reads=("quantize", "model.torch_dtype", *SCORING, *THRESHOLDS),
    placement=lambda _: "device",
    all_cards=True,
    libraries=SCORING_LIBRARIES,
    chosen_libraries=lambda recipe: LIBRARIES[quantizer_of(recipe.quantize)],
    estimates=(f"{JUDGE_ESTIMATES}:of_one_model",),
    skip=_why_not_quantized,
    judges="quantized_weights",
    serves="weights",
    consults=("live", "champion"),
    takes_from=as_rival,
    quotes_rows=True,
)

MERGED_WEIGHTS = Stage(
    name="merged_weights",
    description="The checkpoint as a standalone model, with any adapter merged in.",
    version=2,
    build="xtrain_dagster.stages.quantize.merged:build",
    pin=_pin_merged,
    inputs=MergeInputs,
    metrics=MergedMetrics,
    placement=lambda _: "worker",
    skip=lambda recipe: None if _why_not_quantized(recipe) else "The release is quantized.",
    internal=True,
    serves="weights",
)
