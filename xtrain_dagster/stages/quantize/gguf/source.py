"""Where a model that transformers 5 saved is not as llama.cpp's converter expects it."""

import json
from pathlib import Path
from typing import Any

from xtrain_dagster.models.config import saved_config
from xtrain_dagster.models.hub import CONFIG
from xtrain_dagster.stages.quantize.gguf.metadata import Metadata
from xtrain_dagster.stages.quantize.gguf.pieces import BYTES, sentencepiece_model
from xtrain_dagster.stages.quantize.gguf.splitting import is_sentencepiece

SETTINGS = "tokenizer_config.json"
GRANITE_LAYERS = {"full_attention": "attention", "linear_attention": "mamba"}
GEMMA3_PERIOD = 6
"""llama.cpp takes every sixth layer for one without a sliding window, unless it is told."""


def prepare_source(folder: Path, definition: dict[str, Any], metadata: Metadata) -> dict[str, Any]:
    """Changes a scratch copy's files, and gives the corrections for the converter's process.

    `definition` is the tokenizer's.
    """
    config, settings = saved_config(folder), json.loads((folder / SETTINGS).read_bytes())
    added = [token for token in definition["added_tokens"] if token["content"] not in BYTES]
    if is_sentencepiece(definition):
        (folder / "tokenizer.model").write_bytes(sentencepiece_model(definition))
        settings["added_tokens_decoder"] = {token["id"]: token for token in added}
    elif config["model_type"] == "phi3":  # By this name the converter tells Phi-4 from Phi-3.
        settings["tokenizer_class"] = "GPT2Tokenizer"
    (folder / SETTINGS).write_text(json.dumps(settings), encoding="utf-8")
    stored = json.loads((folder / CONFIG).read_bytes()) | _older_names(config)
    (folder / CONFIG).write_text(json.dumps(stored), encoding="utf-8")
    return {
        "metadata": {**metadata, **_windows(config)},
        "added_tokens": [(token["id"], token["special"]) for token in added],
    }


def _older_names(config: dict[str, Any]) -> dict[str, Any]:
    if config["model_type"] == "granitemoehybrid":
        return {"layer_types": [GRANITE_LAYERS.get(kind, kind) for kind in config["layer_types"]]}
    if config["model_type"] == "gpt2":
        return {"n_ctx": config["n_positions"]}
    return {}


def _windows(config: dict[str, Any]) -> dict[str, list[bool]]:
    slides = [kind == "sliding_attention" for kind in config.get("layer_types") or ()]
    usual = [number % GEMMA3_PERIOD != 0 for number in range(1, len(slides) + 1)]
    if config["model_type"] != "gemma3_text" or slides == usual:
        return {}
    return {"gemma3.attention.sliding_window_pattern": slides}
