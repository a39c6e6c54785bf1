"""A model's config.json, read without transformers."""

import ast
import json
import re
from functools import cache
from pathlib import Path
from typing import Any

from xtrain_dagster.base.errors import UsageError, cause_of
from xtrain_dagster.models.catalogue import has_class_for, source_of
from xtrain_dagster.models.hub import config_file
from xtrain_dagster.models.weights import Weights

WHOLE_TYPE = "whole_type"
"""Beside `model_type`, which is the language model's: that of the checkpoint around it."""
OF_THE_WHOLE = ("architectures", "auto_map", "dtype", "torch_dtype", "quantization_config")
CAUSAL, MULTIMODAL = "AutoModelForCausalLM", "AutoModelForMultimodalLM"


def read_config(weights: Weights) -> dict[str, Any]:
    """The language model's settings, with those of a nested `text_config` lifted to the top."""
    if weights.base:
        return read_config(weights.base)
    path = config_file(weights)
    try:
        config = json.loads(path.read_bytes())
        return lifted({**config})
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(f"{path} is not a model's configuration: {error}") from None


def read_settings(path: Path) -> dict[str, Any]:
    """Empty where there is no such file."""
    try:
        return {**json.loads(path.read_bytes())} if path.is_file() else {}
    except (ValueError, TypeError) as error:
        raise UsageError(f"{path} is damaged: {cause_of(error)}") from None


def lifted(config: dict[str, Any]) -> dict[str, Any]:
    text = config.get("text_config")
    if not text:
        return config
    whole = {name: config[name] for name in OF_THE_WHOLE if config.get(name)}
    if dtype := stored_dtype(config):
        whole["dtype"] = dtype
    # Gemma 3's and LLaVA's makers leave out each setting that has its default, sizes included.
    sizes = _default_sizes({**text}.get("model_type", ""))
    return {**sizes, **config, **text, **whole, WHOLE_TYPE: config.get("model_type")}


@cache
def _default_sizes(model_type: str) -> dict[str, int]:
    """From the source of its configuration class, since importing that takes seconds."""
    package = model_type.removesuffix("_text")
    for node in ast.parse(source_of(f"models/{package}/configuration_{package}.py")).body:
        lines = [ast.unparse(line) for line in getattr(node, "body", ())]
        if f"model_type = {model_type!r}" in lines:
            found = (re.fullmatch(r"(\w+): int[^=]* = (\d+)", line) for line in lines)
            return {match[1]: int(match[2]) for match in found if match}
    return {}


def whole_type(config: dict[str, Any]) -> str:
    return config.get(WHOLE_TYPE) or config.get("model_type", "nameless")


def auto_class_name(config: dict[str, Any]) -> str:
    """Of several multimodal checkpoints, AutoModelForCausalLM loads only the language model."""
    tasks = ("IMAGE_TEXT_TO_TEXT", "MULTIMODAL_LM")
    return MULTIMODAL if any(has_class_for(task, whole_type(config)) for task in tasks) else CAUSAL


def stored_dtype(config: dict[str, Any]) -> str | None:
    return config.get("dtype") or config.get("torch_dtype")


def saved_config(folder: Path) -> dict[str, Any]:
    """Of a whole model that xtrain saved."""
    return read_config(Weights(name=folder.name, identity="", folder=folder))


def is_float32(folder: Path) -> bool:
    return stored_dtype(saved_config(folder)) == "float32"
