"""The chat template in a model's files, read without transformers."""

from pathlib import Path

from xtrain_dagster.models.config import read_settings
from xtrain_dagster.models.hub import local_folder, small_files
from xtrain_dagster.models.weights import Weights

PROCESSOR_FILES = ("chat_template.json", "processor_config.json")
"""Where a multimodal checkpoint may keep its chat template. A tokenizer reads neither."""


def stored_template(weights: Weights) -> str | None:
    own = template_in(local_folder(weights, with_tensors=False))
    if own is None and weights.base:
        return stored_template(weights.base)
    return own


def has_template(weights: Weights) -> bool:
    """Also where its tokenizer has several, by name. One that is downloaded costs no request."""
    folder = small_files(weights)
    if template_in(folder) or stored_template(weights):
        return True
    return bool(read_settings(folder / "tokenizer_config.json").get("chat_template"))


def template_in(folder: Path) -> str | None:
    if (path := folder / "chat_template.jinja").is_file():
        return path.read_text(encoding="utf-8")
    for name in (*PROCESSOR_FILES, "tokenizer_config.json"):
        if isinstance(template := read_settings(folder / name).get("chat_template"), str):
            return template
    return None
