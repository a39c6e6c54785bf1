"""A Llama-like model's sizes, for the trainers that have their own model code."""

from dataclasses import dataclass
from typing import Any

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.recipe.schema import Recipe

LLAMA3_BANDS = {
    "low_freq_factor": 1,
    "high_freq_factor": 4,
    "original_max_position_embeddings": 8192,
}
"""Both programs fix these, and take only the factor."""
NF4_BLOCK = 64 * 256
PEFT_LAYERS = "base_model.model.model.layers"


@dataclass(frozen=True)
class ModelSizes:
    model_type: str
    vocabulary: int
    layers: int
    width: int
    mlp_width: int
    heads: int
    groups: int
    """Key-value heads."""
    head_width: int
    norm_epsilon: float
    rope_base: float
    rope_factor: float
    tied: bool


def architecture_of(config: dict[str, Any], recipe: Recipe) -> ModelSizes:
    """Refuses a model that the program's own code would silently get wrong."""
    rope = {**(config.get("rope_scaling") or {}), **(config.get("rope_parameters") or {})}
    kind, heads = rope.get("rope_type", rope.get("type", "default")), config["num_attention_heads"]
    sizes = ModelSizes(
        model_type=config["model_type"],
        vocabulary=config["vocab_size"],
        layers=config["num_hidden_layers"],
        width=config["hidden_size"],
        mlp_width=config["intermediate_size"],
        heads=heads,
        groups=config.get("num_key_value_heads") or heads,
        head_width=config.get("head_dim") or config["hidden_size"] // heads,
        # Where config.json is silent, these are what transformers takes.
        norm_epsilon=config.get("rms_norm_eps", 1e-6),
        rope_base=rope.get("rope_theta") or config.get("rope_theta") or 10_000,
        rope_factor=rope.get("factor", 1) if kind == "llama3" else 1,
        tied=config.get("tie_word_embeddings", False),
    )
    backend, is_llama = recipe.train.backend, sizes.model_type == "llama"
    window = config.get("use_sliding_window", True) and config.get("sliding_window")
    faults = {
        f"{kind} position scaling": kind != "default"
        and not (is_llama and kind == "llama3" and LLAMA3_BANDS.items() <= rope.items()),
        "a sliding window shorter than data.seq_len": window and window < recipe.data.seq_len,
        "biases": config.get("attention_bias") or config.get("mlp_bias"),
        f"the activation {config.get('hidden_act')}": config.get("hidden_act", "silu") != "silu",
        "quantized weights": config.get("quantization_config"),
        "heads that do not add up to its width": backend == "torchtune"
        and sizes.head_width * heads != sizes.width,
        f"matrices that are no multiple of {NF4_BLOCK:,} for qlora": backend == "torchtune"
        and recipe.train.method.kind == "qlora"
        and any(
            rows * sizes.width % NF4_BLOCK
            for rows in (sizes.width, sizes.mlp_width, sizes.groups * sizes.head_width)
        ),
    }
    if found := [fault for fault, applies in faults.items() if applies]:
        raise UsageError(
            f"model.name: this model has {found[0]}, which {backend}'s own model code cannot "
            "take. Set train.backend to axolotl, unsloth or trl_local."
        )
    return sizes
