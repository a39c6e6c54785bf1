"""The `serving_bundle` stage."""

from pydantic import JsonValue

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.core.inputs import Awaited
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.core.stage import Pins, Stage
from xtrain_dagster.models.config import read_config
from xtrain_dagster.models.weights import MERGED_TYPE, keyed_dtype
from xtrain_dagster.programs.table import LLAMA_CPP
from xtrain_dagster.recipe.release import Serve
from xtrain_dagster.recipe.schema import Recipe
from xtrain_dagster.stages.bundle.parsers import check_parsers
from xtrain_dagster.stages.evaluate.pins import scoring_dtype
from xtrain_dagster.stages.quantize.stages import MERGED_WEIGHTS, ServedInputs
from xtrain_dagster.store.entry import Entry, Metrics, Unlisted


class ServePins(Pins):
    recipe_name: str
    max_model_len: int
    merged_type: str | None = None
    """Of unquantized weights in 16 bits. Another type makes another release."""
    llama_device: str | None = None
    """The kind that llama.cpp's image is chosen for."""

    def content(self) -> dict[str, JsonValue]:
        content: dict[str, JsonValue] = {"the recipe's name": self.recipe_name}
        if self.merged_type:
            content[MERGED_TYPE] = self.merged_type
        if self.llama_device:
            content["the serving device"] = self.llama_device
        return content | {"the served length": self.max_model_len}


class BundleInputs(ServedInputs):
    answering: Entry
    eval_report: Awaited
    """Of the last gate, the run puts into the key only what the confidence is calibrated on."""


class BundleMetrics(Metrics):
    backend: str
    command: Unlisted[str | None] = None
    multimodal: bool = False

    def headline(self) -> str:
        return self.backend


def _pin(invocation: Invocation) -> ServePins:
    serve, base = invocation.recipe.serve, invocation.base_model()
    config, cards = read_config(base), serve.tensor_parallel
    _check_scheme(invocation.recipe)
    check_parsers(serve)

    heads = config.get("num_attention_heads") or config.get("n_head")
    is_llama = serve.backend == LLAMA_CPP
    if serve.slots != Serve().slots and not is_llama:
        raise UsageError(
            f"serve.slots is for {LLAMA_CPP}, and {serve.backend} sizes its own batches. Remove it."
        )
    if heads and not is_llama:  # llama.cpp deals out whole layers.
        shared = config.get("num_key_value_heads") or heads
        # Both servers split the key-value heads among the cards, or copy each to several.
        divisors = [n for n in range(1, heads + 1) if heads % n == 0]
        fits = [n for n in divisors if shared % n == 0 or n % shared == 0]
        if cards not in fits:
            raise UsageError(
                f"serve.tensor_parallel: {cards} cards cannot share the {heads} attention heads "
                f"and {shared} key-value heads of {base.name}. Use one of {fits}."
            )

    longest = config.get("max_position_embeddings") or config.get("n_positions")
    length = min(serve.max_model_len, longest or serve.max_model_len)
    if length < serve.max_model_len and "max_model_len" in serve.model_fields_set:
        raise UsageError(
            f"serve.max_model_len: {base.name} reads at most {longest} tokens, "
            f"not {serve.max_model_len}. Lower it."
        )
    dtype = scoring_dtype(invocation)
    is_rounded = dtype != "float32" and not MERGED_WEIGHTS.skip(invocation.recipe)
    merged_type = keyed_dtype(dtype) if is_rounded else None
    return ServePins(
        recipe_name=invocation.file.name,
        max_model_len=length,
        merged_type=merged_type,
        llama_device=invocation.device.kind if is_llama else None,
    )


def _check_scheme(recipe: Recipe) -> None:
    is_mxfp4 = recipe.quantize.applied_scheme == "quark_mxfp4"
    if is_mxfp4 and recipe.serve.backend == "sglang" and recipe.hardware.gfx_arch != "gfx950":
        raise UsageError(
            "serve.backend: SGLang runs quark_mxfp4 only on gfx950 (MI350X and MI355X), and "
            f"hardware.gfx_arch is {recipe.hardware.gfx_arch}. Use vllm-rocm, which emulates it, "
            "or quantize.scheme: quark_fp8."
        )


SERVING_BUNDLE = Stage(
    name="serving_bundle",
    description="The exact command that serves these weights, and its Kubernetes manifest.",
    version=5,
    build="xtrain_dagster.stages.bundle.build:build",
    pin=_pin,
    inputs=BundleInputs,
    metrics=BundleMetrics,
    reads=(
        "serve",
        "meta.run_name",
        "meta.project",
        "meta.license",
        "meta.description",
        "model.trust_remote_code",
        "model.chat_template_kwargs",
        "hardware.gfx_arch",
    ),
    ignores=("serve.capture", "serve.capture_days"),
    placement=lambda recipe: "worker" if recipe.quantize.is_gguf else "inline",
    serves="bundle",
    quotes_rows=True,
)
