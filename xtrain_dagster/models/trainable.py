"""Refusing, from its configuration, a model that loads but cannot be trained to write text."""

import json
import re
from typing import Any

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.models.catalogue import has_class_for, is_known
from xtrain_dagster.models.config import read_config, whole_type
from xtrain_dagster.models.hub import ADAPTER_CONFIG, NO_GGUF, config_file, small_files
from xtrain_dagster.models.mixtures import TRANSPOSED_EXPERTS
from xtrain_dagster.models.weights import Weights

WRITING_TASKS = ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "MULTIMODAL_LM")
LOOK_AHEAD = ("xlnet", "cpmant", "bert-generation")
"""Transformers lists them as causal, but each token sees those after it."""
NEED_AN_IMAGE = ("blip-2", "instructblip", "instructblipvideo", "kosmos-2")
OTHER_HEAD = re.compile(r"For\w*(Classification|QuestionAnswering|MultipleChoice|Reward\w*)$")
UNMERGEABLE = re.compile(r"PROMPT|PREFIX|P_TUNING|CPT|CARTRIDGE|POLY|XLORA")
"""PEFT's methods that change no weight."""


def check_trainable(weights: Weights, field: str, quantizes: bool = False) -> None:
    """`quantizes` says that training is to quantize it, as QLoRA does."""
    if weights.base:
        _check_adapter(weights, field)
        check_trainable(weights.base, f"{field.partition(',')[0]}, the adapter's base", quantizes)
        return
    config = read_config(weights)
    outer = json.loads(config_file(weights).read_bytes())
    if _is_gguf(weights):
        raise UsageError(f"{field}: {weights.name} holds GGUF files. {NO_GGUF}")
    if what := _other_kind(outer, config, weights.trust_remote_code):
        raise UsageError(
            f"{field}: {weights.name} is {what}. xtrain trains causal language models, which "
            "write text a token at a time, such as Llama, Qwen or Gemma."
        )
    _check_quantization(weights, config, field, quantizes)
    _check_experts(weights, config, field)


def check_writes_text(weights: Weights, field: str) -> None:
    """For a model that is only asked, which may be quantized."""
    if weights.base:
        _check_adapter(weights, field)
        check_writes_text(weights.base, field)
        return
    outer = json.loads(config_file(weights).read_bytes())
    if what := _other_kind(outer, read_config(weights), weights.trust_remote_code):
        raise UsageError(f"{field}: {weights.name} is {what}. Name a chat model.")


def _other_kind(outer: dict[str, Any], config: dict[str, Any], trusted: bool) -> str | None:
    kind, classes = outer.get("model_type") or "", outer.get("architectures") or ()
    if other := next(filter(OTHER_HEAD.search, classes), None):
        return f"a {other}, whose head gives scores and not text"
    has_own_code = trusted and "AutoModelForCausalLM" in (outer.get("auto_map") or ())
    if not kind or not is_known(kind) or has_own_code:
        return None
    if outer.get("is_encoder_decoder"):
        return f"an encoder-decoder model ({kind})"
    is_encoder = has_class_for("MASKED_LM", kind) and not config.get("is_decoder")
    is_opened = config.get("use_bidirectional_attention") in (True, "all")
    if is_encoder or kind in LOOK_AHEAD or is_opened:
        return f"a {kind} model that reads text in both directions"
    if not any(has_class_for(task, kind) for task in WRITING_TASKS):
        return f"a {kind} model, which writes no text"
    hides_text = {"text_config", "vocab_size"}.isdisjoint(outer)
    if kind in NEED_AN_IMAGE or (hides_text and not has_class_for("CAUSAL_LM", kind)):
        return f"a {kind} model, whose language model does not run alone"
    return None


def _check_quantization(
    weights: Weights, config: dict[str, Any], field: str, quantizes: bool
) -> None:
    if not (settings := config.get("quantization_config")):
        return
    method = settings.get("quant_method")
    if method == "mxfp4" and not quantizes:  # It is unpacked as it loads, with no loss.
        return
    if method == "mxfp4":
        raise UsageError(
            f"{field}: {weights.name} is already quantized (mxfp4), so qlora cannot quantize it. "
            "Set train.method.kind: lora, which unpacks it."
        )
    raise UsageError(
        f"{field}: {weights.name} is already quantized{f' ({method})' if method else ''}, and "
        "what is learned could not be merged into it. Name the model that it was made from. To "
        "train that in 4 bits, set train.method.kind: qlora."
    )


def _check_experts(weights: Weights, config: dict[str, Any], field: str) -> None:
    if whole_type(config) not in TRANSPOSED_EXPERTS:
        return
    inner = config.get("moe_intermediate_size")
    if inner and config.get("hidden_size") in (inner, 2 * inner):
        raise UsageError(
            f"{field}: {weights.name} has square experts, so transformers cannot tell which way "
            "round its files hold them. Choose another model."
        )


def _check_adapter(weights: Weights, field: str) -> None:
    config = json.loads((small_files(weights) / ADAPTER_CONFIG).read_bytes())
    task, method = config.get("task_type"), str(config.get("peft_type"))
    if task not in (None, "CAUSAL_LM"):
        raise UsageError(
            f"{field}: {weights.name} is an adapter for the task {task}, and not for writing text "
            "(CAUSAL_LM). Name its base model, or another adapter."
        )
    if config.get("layer_replication"):
        raise UsageError(
            f"{field}: {weights.name} is an adapter that repeats layers (layer_replication), so it "
            "cannot be merged into its base's weights. Name its base model, or another adapter."
        )
    if UNMERGEABLE.search(method) or config.get("alora_invocation_tokens"):
        raise UsageError(
            f"{field}: {weights.name} is an adapter of a kind ({method}) that cannot be merged "
            "into its base's weights. Name its base model, or a plain LoRA adapter."
        )


def _is_gguf(weights: Weights) -> bool:
    """Some have a config.json beside them. The Hub is not asked for its list of files."""
    if weights.folder is None:
        return weights.name.lower().endswith("-gguf")
    suffixes = {path.suffix for path in weights.folder.iterdir()}
    return ".gguf" in suffixes and suffixes.isdisjoint((".safetensors", ".bin"))
