"""A Megatron `torch_dist` checkpoint as transformers' or PEFT's tensors, with no Megatron here."""

import pickle
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.state_dict_loader import load

from xtrain_dagster.stages.train.backends.architecture import PEFT_LAYERS, ModelSizes

LAYER = re.compile(r"decoder\.layers\.(?:(\d+)\.)?(.+)")
ADAPTER_B = re.compile(r"decoder\.layers\.(\d+)\.(.+)\.adapter\.linear_out\.weight")
OUTER = {
    "embedding.word_embeddings.weight": "model.embed_tokens.weight",
    "output_layer.weight": "lm_head.weight",
    "decoder.final_layernorm.weight": "model.norm.weight",
}
NORMS = {
    "self_attention.linear_qkv.layer_norm_weight": "input_layernorm.weight",
    "mlp.linear_fc1.layer_norm_weight": "post_attention_layernorm.weight",
    "self_attention.q_layernorm.weight": "self_attn.q_norm.weight",
    "self_attention.k_layernorm.weight": "self_attn.k_norm.weight",
}
PROJECTIONS = {
    "self_attention.linear_qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "self_attention.linear_proj": ("self_attn.o_proj",),
    "mlp.linear_fc1": ("mlp.gate_proj", "mlp.up_proj"),
    "mlp.linear_fc2": ("mlp.down_proj",),
}

Tensors = dict[str, Tensor]


def read_checkpoint(folder: Path, *, adapted: bool) -> Tensors:
    """The adapter's tensors or the model's, one for each layer, and not the optimizer's."""
    reader = _Reader(folder)
    tensors = {
        name: torch.empty(stored.size, dtype=stored.properties.dtype)
        for name, stored in reader.read_metadata().state_dict_metadata.items()
        if isinstance(stored, TensorStorageMetadata)
        and (name in OUTER or LAYER.fullmatch(name))
        and (".adapter." in name) == adapted
    }
    load(tensors, storage_reader=reader, no_dist=True)
    for gate in [name for name in tensors if name.endswith("weight_w")]:  # SwiGLU, kept in halves.
        halves = tensors.pop(gate), tensors.pop(f"{gate[:-1]}v")
        tensors[gate.removesuffix("_w")] = torch.cat(halves, dim=-2)
    for name in list(tensors):
        if (found := LAYER.fullmatch(name)) and found[1] is None:  # Like layers are stacked.
            for number, tensor in enumerate(tensors.pop(name)):
                tensors[f"decoder.layers.{number}.{found[2]}"] = tensor
    return tensors


def to_transformers(tensors: Tensors, sizes: ModelSizes) -> Tensors:
    converted = {}
    for name, tensor in tensors.items():
        if (found := LAYER.fullmatch(name)) is None:  # Megatron pads the vocabulary.
            converted[OUTER[name]] = tensor[: sizes.vocabulary] if tensor.ndim > 1 else tensor
        elif found[2] in NORMS:
            converted[f"model.layers.{found[1]}.{NORMS[found[2]]}"] = tensor
        else:
            parts = _unfused(found[2].removesuffix(".weight"), tensor, sizes)
            converted |= {f"model.layers.{found[1]}.{k}.weight": v for k, v in parts.items()}
    return converted


def to_peft(tensors: Tensors, sizes: ModelSizes) -> Tensors:
    """The projections of a fused layer each get its `A`, and their own rows of its `B`."""
    converted = {}
    for name, tensor in tensors.items():
        if found := ADAPTER_B.fullmatch(name):
            for layer, rows in _unfused(found[2], tensor, sizes).items():
                prefix = f"{PEFT_LAYERS}.{found[1]}.{layer}"
                converted[f"{prefix}.lora_A.weight"] = tensors[name.replace("_out.", "_in.")]
                converted[f"{prefix}.lora_B.weight"] = rows
    return converted


def _unfused(layer: str, tensor: Tensor, sizes: ModelSizes) -> Tensors:
    names = PROJECTIONS[layer]
    if len(names) < 3:
        return dict(zip(names, tensor.chunk(len(names)), strict=True))
    # Each key-value head's rows follow those of the query heads that it serves.
    widths = [sizes.heads // sizes.groups * sizes.head_width, sizes.head_width, sizes.head_width]
    parts = tensor.unflatten(0, (sizes.groups, -1)).split(widths, dim=1)
    return {name: part.flatten(0, 1) for name, part in zip(names, parts, strict=True)}


class _Unread:
    """Stands for an object of Megatron's own, such as a plan for the next save."""

    def __init__(self, *_: object, **__: object) -> None: ...


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_foreign = module.partition(".")[0] in ("megatron", "primus")
        return type(name, (_Unread,), {}) if is_foreign else super().find_class(module, name)


class _Reader(FileSystemReader):
    def read_metadata(self, *_: Any, **__: Any) -> Metadata:
        with Path(self.path, ".metadata").open("rb") as file:
            stored = _Unpickler(file).load()
        return Metadata(stored.state_dict_metadata, storage_data=stored.storage_data)
