"""Giving a model's embeddings and output layer a row for each of its tokenizer's ids."""

from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.models.config import read_config, read_settings
from xtrain_dagster.models.hub import local_folder
from xtrain_dagster.models.weights import Weights

BLOCK_ROWS = 4096
FIXED_VOCABULARIES = ("deepseek_v4", "mllama_text_model", "xlstm")
"""transformers resizes these wrongly, or not at all."""
TEXT_ROLES = ("bos_token", "eos_token", "pad_token", "unk_token")


def lacks_rows(weights: Weights) -> bool:
    """Whether tokens were added to the tokenizer, and the model was not resized."""
    rows = read_config(weights).get("vocab_size")
    return rows is not None and rows_needed(local_folder(weights, with_tensors=False)) > rows


def rows_needed(folder: Path) -> int:
    """For the tokens added to the tokenizer in a folder.

    One that only stands for an image or a sound needs none: Gemma 3's text model has no row for it.
    """
    settings = read_settings(folder / "tokenizer_config.json")
    listed = settings.get("added_tokens_decoder", {}).items()
    ids = {token["content"]: int(number) for number, token in listed}
    ids |= read_settings(folder / "added_tokens.json")
    if (path := folder / "tokenizer.json").is_file():
        ids |= _added_in(path, path.stat().st_mtime_ns)
    for role, token in settings.items():
        if role.endswith("_token") and role not in TEXT_ROLES and isinstance(token, str):
            ids.pop(token, None)
    return max(ids.values(), default=-1) + 1


def grow(model: PreTrainedModel, rows: int) -> PreTrainedModel:
    if rows > len(model.get_input_embeddings().weight):
        resize(model, rows)
    return model


@torch.no_grad()
def resize(model: PreTrainedModel, rows: int) -> None:
    """A new row is the mean of the others: never the likeliest, and the same on every load."""
    before = len(model.get_input_embeddings().weight)
    if (kind := model.config.get_text_config().model_type) in FIXED_VOCABULARIES:
        raise UsageError(
            f"The tokenizer or adapter needs {rows:,} rows of embeddings, and the model has "
            f"{before:,}. A {kind} model cannot be resized. Use the tokenizer that it came with."
        )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # For a family's further tables of tokens.
        model.resize_token_embeddings(rows, mean_resizing=False)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        for weight in layer.parameters(recurse=False):
            weight[before:] = mean_row(weight[:before], torch.float64)


def mean_row(matrix: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    sums = [block.sum(0, dtype=dtype) for block in matrix.split(BLOCK_ROWS)]
    return torch.stack(sums).sum(0) / len(matrix)


@lru_cache(maxsize=8)
def _added_in(path: Path, changed: int) -> dict[str, int]:
    """Kept until the file is `changed`, since it has tens of megabytes."""
    return {token["content"]: token["id"] for token in read_settings(path).get("added_tokens", ())}
