"""Weights as a torch model, and as a folder that stands alone."""

import json
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerBase

from xtrain_dagster.base.errors import GateRefusedError
from xtrain_dagster.models.config import read_config
from xtrain_dagster.models.hub import local_folder
from xtrain_dagster.models.quark import prepare_quark, unpack_layers
from xtrain_dagster.models.weights import Weights

BASE_QUANTIZATION = "base_quantization.json"
"""In a QLoRA adapter's folder: the BitsAndBytesConfig of the base that it was trained on."""
GENERATION_CONFIG = "generation_config.json"


def load_model(weights: Weights, dtype: torch.dtype, **options: Any) -> PreTrainedModel:
    """A plain transformers model on the CPU, with any adapters merged in."""
    if weights.base:
        return _merge(weights, weights.base, dtype, options)
    quantization = read_config(weights).get("quantization_config") or {}
    is_quark = quantization.get("quant_method") == "quark"
    if is_quark:
        prepare_quark()
    # On a GPU, transformers would otherwise fetch unpinned kernels from the Hub, and put them over
    # the fast path's own each time that the model turns from training to validation.
    options |= {"use_kernels": False, "trust_remote_code": weights.trust_remote_code}
    model = AutoModelForCausalLM.from_pretrained(local_folder(weights), dtype=dtype, **options)
    if is_quark:
        unpack_layers(model, dtype)
    return model


def stop_tokens(weights: Weights, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The model's own, and the token that ends a turn in its template: a base model lacks that."""
    tokens = stop_tokens(weights.base, tokenizer) if weights.base else []
    folder = local_folder(weights, with_tensors=False)
    for path in (folder / GENERATION_CONFIG, folder / "config.json"):
        own = json.loads(path.read_bytes()).get("eos_token_id") if path.is_file() else None
        if own is not None:
            tokens += own if isinstance(own, list) else [own]
            break
    mark = "xtrain-answer"
    turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": mark}]
    ending = tokenizer.apply_chat_template(turns, tokenize=False).rpartition(mark)[2].strip()
    first = tokenizer.encode(ending, add_special_tokens=False)[:1]
    tokens += [token for token in first if token in tokenizer.added_tokens_decoder]
    return list(dict.fromkeys([*tokens, tokenizer.eos_token_id]))


def load_for_export(
    weights: Weights, dtype: torch.dtype, tokenizer: PreTrainedTokenizerBase
) -> PreTrainedModel:
    model = load_model(weights, dtype)
    for name, tensor in model.named_parameters():
        # Only an ungated model gets this far unscored.
        if not tensor.isfinite().all():
            raise GateRefusedError(f"Refused: {name} holds a NaN or an infinity. Train again.")
    model.generation_config.eos_token_id = stop_tokens(weights, tokenizer)
    return model


def save_standalone(
    weights: Weights, dtype: torch.dtype, tokenizer: PreTrainedTokenizerBase, folder: Path
) -> None:
    load_for_export(weights, dtype, tokenizer).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _merge(
    adapter: Weights, base: Weights, dtype: torch.dtype, options: dict[str, Any]
) -> PreTrainedModel:
    from peft import PeftModel
    from peft.tuners.tuners_utils import BaseTunerLayer

    folder = local_folder(adapter)
    model = load_model(base, dtype, **options)
    if (folder / BASE_QUANTIZATION).is_file():
        _round_as_trained(model, json.loads((folder / BASE_QUANTIZATION).read_bytes()))
    wrapped = PeftModel.from_pretrained(model, folder, torch_device="cpu")
    head, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
    adapted = any(isinstance(layer, BaseTunerLayer) for layer in (head, embeddings))
    if adapted and head.weight is embeddings.weight:
        # Merging into one shared matrix would give each layer the other's change too.
        plain = head.get_base_layer() if isinstance(head, BaseTunerLayer) else head
        plain.weight = torch.nn.Parameter(plain.weight.detach().clone())
    model = wrapped.merge_and_unload()
    if model.get_output_embeddings().weight is not model.get_input_embeddings().weight:
        model.config.tie_word_embeddings = False
        model.config.get_text_config().tie_word_embeddings = False
    return model


def _round_as_trained(model: PreTrainedModel, settings: dict[str, Any]) -> None:
    """A QLoRA adapter corrects the quantized base, so that is the one to merge it into."""
    from bitsandbytes import functional
    from transformers.pytorch_utils import Conv1D
    from transformers.quantizers.base import get_keys_to_not_convert
    from transformers.quantizers.quantizers_utils import should_convert_module

    skipped = settings.get("llm_int8_skip_modules") or get_keys_to_not_convert(model)
    for name, layer in model.named_modules():
        if type(layer) not in (torch.nn.Linear, Conv1D) or not should_convert_module(name, skipped):
            continue
        weight = layer.weight.data.T if isinstance(layer, Conv1D) else layer.weight.data
        if settings.get("load_in_4bit"):
            packed = functional.quantize_4bit(
                weight.contiguous(),
                quant_type=settings["bnb_4bit_quant_type"],
                compress_statistics=settings["bnb_4bit_use_double_quant"],
            )
            weight.copy_(functional.dequantize_4bit(*packed))
        else:
            rows, scales, _ = functional.int8_vectorwise_quant(weight.contiguous().half())
            weight.copy_(functional.int8_vectorwise_dequant(rows, scales))
