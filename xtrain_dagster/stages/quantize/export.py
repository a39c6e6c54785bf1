"""Quantizing a model with AMD Quark, on the training rows that calibrate it, and saving it."""

import copy
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
import torch
from transformers import PreTrainedModel

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.models.quark import prepare_quark
from xtrain_dagster.stages.quantize.schemes import Scheme

# Laid out as Llama is, but Quark has no GPTQ settings for them.
GPTQ_AS_LLAMA = ("qwen3",)
MAX_TOKENS = 2048
# A row's tokens are those of whichever of these columns its training method has.
PARTS = ("input_ids", "prompt_ids", "chosen_ids", "completion_ids")


def export(
    model: PreTrainedModel,
    scheme: Scheme,
    rows: list[list[int]],
    other_dtype: torch.dtype,
    folder: Path,
) -> None:
    """`other_dtype` is for what stays unquantized: embeddings, norms and the output layer."""
    prepare_quark()
    from quark.torch import ModelQuantizer, export_safetensors
    from quark.torch.quantization.nn.modules.mixin import QuantMixin

    quantizer = ModelQuantizer(_settings(scheme, model.config.model_type))
    # GPTQ replays one sample's positions and mask for all, so they must be equally long.
    samples = equal_blocks(rows) if scheme.algorithm else rows
    # One a batch: padding would be calibrated on too.
    batches = [torch.tensor([sample], device=model.device) for sample in samples]
    loader = torch.utils.data.DataLoader(batches, batch_size=None) if rows else None  # type: ignore[arg-type, var-annotated]
    with torch.no_grad():
        model = quantizer.freeze(quantizer.quantize_model(model.eval(), loader))
        for layer in model.modules():
            for name, tensor in layer.named_parameters(recurse=False):
                if name == "bias" or not isinstance(layer, QuantMixin):
                    tensor.data = tensor.data.to(other_dtype)
        export_safetensors(model, folder)


def _settings(scheme: Scheme, model_type: str) -> Any:
    from quark.torch import LLMTemplate
    from quark.torch.quantization.config.algo_configs import get_algo_config

    if model_type not in LLMTemplate.list_available():
        raise UsageError(
            f"quantize.scheme: Quark cannot quantize a {model_type} model. "
            "Set quantize.enabled: false."
        )
    template = LLMTemplate.get(model_type)
    if scheme.algorithm is None:
        return template.get_config(scheme.name)
    layout = "llama" if model_type in GPTQ_AS_LLAMA else model_type
    if (algorithm := get_algo_config(scheme.algorithm, layout)) is None:
        raise UsageError(
            f"quantize.scheme: Quark has no GPTQ settings for a {model_type} model. Use quark_fp8."
        )
    algorithms = {scheme.algorithm: copy.deepcopy(algorithm)}
    return template.get_config(scheme.name, algorithm=scheme.algorithm, algo_configs=algorithms)


def calibration_rows(token_shards: Path, count: int) -> list[list[int]]:
    """Spread evenly over the training order, which may be the order of a sorted file."""
    files = [pq.ParquetFile(path) for path in sorted(token_shards.glob("train-*.parquet"))]
    total = sum(file.metadata.num_rows for file in files)
    count = min(count, total)
    positions = [n * total // count for n in range(count)]
    rows, start = [], 0
    for file in files:
        columns = [name for name in PARTS if name in file.schema_arrow.names]
        for group in range(file.num_row_groups):
            end = start + file.metadata.row_group(group).num_rows
            if wanted := [position - start for position in positions if start <= position < end]:
                for row in file.read_row_group(group, columns).take(wanted).to_pylist():
                    rows.append([token for name in columns for token in row[name]][:MAX_TOKENS])
            start = end
    return rows


def equal_blocks(rows: list[list[int]]) -> list[list[int]]:
    """The rows end to end, cut to the longest one's length. The last block wraps around."""
    tokens, length = [token for row in rows for token in row], max(map(len, rows))
    wrapped = tokens + tokens[:length]
    return [wrapped[start : start + length] for start in range(0, len(tokens), length)]
