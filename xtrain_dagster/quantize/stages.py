"""The `quantized_weights` and `merged_weights` stages. A recipe runs exactly one of them."""

from pydantic import JsonValue

from xtrain_dagster.errors import UsageError
from xtrain_dagster.evaluate.pins import ScorePins, pin_scoring, scoring_dtype
from xtrain_dagster.evaluate.stages import SCORING, THRESHOLDS, as_rival
from xtrain_dagster.models.config import read_config
from xtrain_dagster.models.weights import Weights
from xtrain_dagster.pipeline.launch import Launch
from xtrain_dagster.pipeline.requirements import has_compiler, require_extra
from xtrain_dagster.pipeline.stage import Pins, Stage
from xtrain_dagster.quantize.schemes import choose_scheme
from xtrain_dagster.recipe.schema import Recipe


class MergePins(Pins):
    base: Weights
    dtype: str
    """The one that the gate scored in, so that the release is the very model that passed."""

    def content(self) -> dict[str, JsonValue]:
        return {"the merged weights' type": self.dtype}


def _why_not_quantized(recipe: Recipe) -> str | None:
    if not recipe.quantize.enabled:
        return "quantize.enabled is false, so the release holds unquantized weights."
    if recipe.quantize.scheme == "none":
        return "quantize.scheme is none, so the release holds unquantized weights."
    return None


def _pin(launch: Launch) -> ScorePins:
    settings = launch.recipe.quantize
    require_extra("quark", "quantize", f"quantize.scheme {settings.scheme}")
    if not has_compiler():
        raise UsageError(
            f"quantize.scheme {settings.scheme} needs a C++ compiler for Quark's kernels. "
            "Install g++ or clang, or set quantize.enabled: false."
        )
    choose_scheme(settings, read_config(launch.base_model()))
    return pin_scoring(launch)


def _pin_merge(launch: Launch) -> MergePins:
    return MergePins(base=launch.base_model(), dtype=scoring_dtype(launch))


QUANTIZED_WEIGHTS = Stage(
    name="quantized_weights",
    description="Merged and quantized weights, reloaded from disk and put through the gate.",
    version=2,
    build="xtrain_dagster.quantize.quantized:build",
    pin=_pin,
    inputs=(
        "checkpoint",
        "eval_report",
        "token_shards",
        "baseline_report",
        "eval_items",
        "dataset_shards",
    ),
    reads=("quantize", "model.torch_dtype", *SCORING, *THRESHOLDS),
    placement=lambda _: "device",
    skip=_why_not_quantized,
    judges="quantized_weights",
    waits_for=("source_rows", "data_check"),
    consults=("live", "champion"),
    takes_from=as_rival,
)

MERGED_WEIGHTS = Stage(
    name="merged_weights",
    description="The checkpoint as a standalone model, with any adapter merged in.",
    version=1,
    build="xtrain_dagster.quantize.merged:build",
    pin=_pin_merge,
    inputs=("checkpoint", "eval_report"),
    placement=lambda _: "worker",
    skip=lambda recipe: None if _why_not_quantized(recipe) else "The release is quantized.",
    internal=True,
)
