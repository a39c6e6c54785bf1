"""A model's config.json, read without transformers."""

import json
from pathlib import Path
from typing import Any

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.models.hub import local_folder
from xtrain_dagster.models.weights import Weights


def read_config(weights: Weights) -> dict[str, Any]:
    """The language model's settings, with those of a nested `text_config` lifted to the top."""
    if weights.base:
        return read_config(weights.base)
    path = _config_file(weights)
    try:
        config = json.loads(path.read_bytes())
        return {**config, **(config.get("text_config") or {})}
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(f"{path} is not a model's configuration: {error}") from None


def _config_file(weights: Weights) -> Path:
    """Every run reads it several times, so one that has been downloaded costs no request."""
    if not weights.folder:
        from huggingface_hub import try_to_load_from_cache

        cached = try_to_load_from_cache(weights.name, "config.json", revision=weights.commit)
        if isinstance(cached, str):
            return Path(cached)
    return local_folder(weights, with_tensors=False) / "config.json"
