"""How a model that is scored lies on the run's devices, from its configuration alone."""

from dataclasses import dataclass
from typing import Any

from xtrain_dagster.base.device import Device
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.numbers import memory_text
from xtrain_dagster.base.worker_memory import worker_memory
from xtrain_dagster.stages.train.memory import RUNTIME_BYTES, device_class
from xtrain_dagster.stages.train.shape import Shape, shape_of, width_of

LEAST_TOKENS = 4096
"""The cache that a copy needs beside its weights: a few-shot prompt and its answer."""


@dataclass(frozen=True)
class Copy:
    """One copy of a model."""

    cards: int
    """The fewest that hold it. They divide its attention heads, as vLLM requires."""
    cache_tokens: int | None
    """The tokens whose keys and values fit beside the weights. None if that is not known."""


def fit_copy(
    config: dict[str, Any], dtype: str, device: Device, name: str, use: str = "Scoring"
) -> Copy:
    """Refuses a model that all of `device.count` cards cannot hold, by its `name` and `use`."""
    shape, usable = shape_of(config), device.usable_bytes
    if shape is None or usable is None:
        return Copy(cards=1, cache_tokens=None)
    width = width_of(dtype)
    weights = _weight_bytes(shape, config, width)
    token = shape.token_cache_bytes(width)
    least = min(LEAST_TOKENS, config.get("max_position_embeddings") or LEAST_TOKENS)
    runtime = RUNTIME_BYTES[device_class(device)]
    shared = config.get("num_key_value_heads") or config["num_attention_heads"]
    splits = _splits(config["num_attention_heads"], shared, device)
    for cards in splits:
        # With more cards than key-value heads, each head's cache is held several times.
        tokens = int((usable - runtime - weights / cards) * min(cards, shared) // token)
        if tokens >= least:
            return Copy(cards, tokens)
    most = splits[-1]
    need = runtime + weights / most + least * token / min(most, shared)
    where = f" on each of {most} cards" if most > 1 else ""
    if device.torch_name == "cuda":
        remedy = "Give the recipe more cards with hardware.gpus, or choose a smaller model."
    else:
        remedy = "Run it on a GPU, which runs it in half precision, or choose a smaller model."
    raise UsageError(
        f"{use} {name} in {dtype} needs about {memory_text(need)}{where}, and {device.name} has "
        f"{memory_text(usable)} to use. {remedy}"
    )


def check_merging(config: dict[str, Any], dtype: str, device: Device, name: str) -> None:
    """For transformers, an adapter is merged into the whole model before that goes to a card."""
    if (shape := shape_of(config)) is None:
        return
    need = RUNTIME_BYTES["cpu"] + _weight_bytes(shape, config, width_of(dtype))
    if need > (there := worker_memory(device.count)):
        raise UsageError(
            f"Scoring an adapter of {name} takes about {memory_text(need)} of the host's memory, "
            f"and a worker has {memory_text(there)}. Give it more, or score with vLLM, for which "
            "the merge is written in pieces: xtrain backend install vllm"
        )


def _weight_bytes(shape: Shape, config: dict[str, Any], width: int) -> int:
    quantization = config.get("quantization_config") or {}
    method = quantization.get("quant_method")
    # Transformers scores a Quark export unpacked.
    if not quantization or method == "quark":
        return shape.weights * width
    has_four_bits = quantization.get("load_in_4bit") or method == "mxfp4"
    bits = quantization.get("bits") or (4 if has_four_bits else 8)
    return int(shape.layer_weights * bits / 8) + shape.embedding_weights * width


def _splits(heads: int, shared: int, device: Device) -> list[int]:
    """A CPU's `count` is of processes, which share one memory."""
    most = device.count if device.torch_name == "cuda" else 1
    divisors = [n for n in range(1, most + 1) if heads % n == 0]
    return [n for n in divisors if shared % n == 0 or n % shared == 0]
