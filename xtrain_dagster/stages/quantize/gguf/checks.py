"""What a GGUF export needs of the model and the machine, refused before any data is read."""

import json
from pathlib import Path
from typing import Any

from pydantic import JsonValue
from tokenizers import Tokenizer

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.models.config import read_config, whole_type
from xtrain_dagster.models.hub import config_file, local_folder
from xtrain_dagster.models.stored_template import stored_template, template_in
from xtrain_dagster.models.weights import Weights
from xtrain_dagster.programs.llama_cpp import LlamaCpp, newer_build, require_llama_cpp
from xtrain_dagster.stages.evaluate.pins import scoring_dtype
from xtrain_dagster.stages.quantize.checks import check_merge_memory
from xtrain_dagster.stages.quantize.gguf.converter_source import ConverterSource
from xtrain_dagster.stages.quantize.gguf.splitting import is_sentencepiece, splitting_name
from xtrain_dagster.stages.quantize.gguf.starts import Starts
from xtrain_dagster.store.store import Store

ONLY_SILU = ("granite", "llama", "mistral", "mixtral", "olmo2", "phi3", "qwen2", "qwen3")
"""llama.cpp builds these with SiLU, whatever their config says."""
NO_WINDOW = ("mistral", "mixtral", "phi3", "qwen2", "qwen3")
"""It runs these without their sliding window."""


def check(invocation: Invocation) -> dict[str, JsonValue]:
    recipe, base = invocation.recipe, invocation.base_model()
    llama = require_llama_cpp(f"quantize.scheme {recipe.quantize.scheme}", converts=True)
    if reason := why_no_gguf(llama, base, invocation.store, recipe.serve.max_model_len):
        raise UsageError(
            f"quantize.scheme: {reason}. For a release that is no GGUF file, set "
            "quantize.enabled: false and remove any serve.backend."
        )
    check_merge_memory(read_config(base), scoring_dtype(invocation))
    _check_template(invocation, recipe.model.chat_template or stored_template(base))
    return {"llama.cpp": llama.version, "llama.cpp's converter": llama.converter_digest}


def check_saved_template(invocation: Invocation, token_shards: Path) -> None:
    """Before training. Only the rows tell whether a template gets fills, or which."""
    _check_template(invocation, template_in(token_shards / "tokenizer"))


def why_no_gguf(
    llama: LlamaCpp, base: Weights, store: Store, served_length: int = 8192
) -> str | None:
    """Why a model's export would fail or be wrong, as far as its small files show."""
    assert llama.converter is not None, "it was asked for with `converts`"
    source = ConverterSource(llama.converter)
    config = read_config(base)
    kind = config.get("model_type")
    if (name := _class_name(base)) and not source.knows(name):
        return (
            f"llama.cpp's converter does not know {name}, the class of a {whole_type(config)} model"
        )
    if kind in ONLY_SILU and config.get("hidden_act", "silu") not in ("silu", "swish"):
        return f"llama.cpp runs a {kind} model with SiLU, and this one has {config['hidden_act']}"
    window = config.get("sliding_window") if config.get("use_sliding_window", True) else None
    longest = min(served_length, config.get("max_position_embeddings") or served_length)
    if kind in NO_WINDOW and window and window < longest:
        return (
            f"llama.cpp runs a {kind} model without its sliding window, and so is right only with "
            f"a serve.max_model_len of at most {window}"
        )
    if (splitting := _splitting(base, source)) is None:
        return f"llama.cpp does not know how the tokenizer of {base.name} splits text"
    if llama.server.is_relative_to(llama.converter.parent):
        return None  # They are of one version.
    architecture = source.architecture(name) if name else None
    return Starts(llama, store).why_too_old(architecture, splitting)


def _check_template(invocation: Invocation, template: str | None) -> None:
    if template is None:
        return
    starts = Starts(require_llama_cpp("A GGUF export"), invocation.store)
    if cause := starts.why_unreadable(template, invocation.recipe.model.chat_template_kwargs):
        raise UsageError(
            f"model.chat_template: {cause}. Write one that it reads, or {newer_build()}."
        )


def _class_name(weights: Weights) -> str | None:
    """The one that the converter goes by."""
    if weights.base:
        return _class_name(weights.base)
    config = json.loads(config_file(weights).read_bytes())
    names = (config.get("text_config") or {}).get("architectures") or config.get("architectures")
    return str(names[0]) if names else None


def _splitting(weights: Weights, source: ConverterSource) -> str | None:
    """The file's `tokenizer.ggml.pre`. None if there is no name, and empty if none shows.

    A tokenizer that is kept in another form shows only once transformers has loaded it.
    """
    path = local_folder(weights, with_tensors=False) / "tokenizer.json"
    if not path.is_file():
        return _splitting(weights.base, source) if weights.base else ""
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception:  # The library raises nothing narrower, and loading it says what is wrong.
        return ""
    definition: dict[str, Any] = json.loads(tokenizer.to_str())
    if is_sentencepiece(definition):
        return ""
    return splitting_name(definition) or source.splitting(tokenizer)
