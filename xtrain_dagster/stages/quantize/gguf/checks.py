"""What a GGUF export needs of the model and the machine, refused before any data is read."""

import json
import re
from ast import literal_eval
from hashlib import sha256
from typing import Any

from pydantic import JsonValue
from tokenizers import Tokenizer

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.files import write_atomically
from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.models.config import read_config, whole_type
from xtrain_dagster.models.hub import config_file, local_folder
from xtrain_dagster.models.stored_template import stored_template
from xtrain_dagster.models.weights import Weights
from xtrain_dagster.programs.llama_cpp import LlamaCpp, require_llama_cpp
from xtrain_dagster.stages.evaluate.pins import scoring_dtype
from xtrain_dagster.stages.quantize.checks import check_merge_memory
from xtrain_dagster.stages.quantize.gguf.splitting import is_sentencepiece, splitting_name

ONLY_SILU = ("granite", "llama", "mistral", "mixtral", "olmo2", "phi3", "qwen2", "qwen3")
"""llama.cpp builds these with SiLU, whatever their config says."""
NO_WINDOW = ("mistral", "mixtral", "phi3", "qwen2", "qwen3")
"""It runs these without their sliding window."""


def check(invocation: Invocation) -> dict[str, JsonValue]:
    recipe, base = invocation.recipe, invocation.base_model()
    llama = require_llama_cpp(f"quantize.scheme {recipe.quantize.scheme}", converts=True)
    if reason := why_no_gguf(llama, base, recipe.serve.max_model_len):
        raise UsageError(
            f"quantize.scheme: {reason}. For a release that is no GGUF file, set "
            "quantize.enabled: false and remove any serve.backend."
        )
    check_merge_memory(read_config(base), scoring_dtype(invocation))
    _check_template(invocation, llama)
    return {"llama.cpp": llama.version, "llama.cpp's converter": llama.converter_digest}


def why_no_gguf(llama: LlamaCpp, base: Weights, served_length: int = 8192) -> str | None:
    """Why a model's export would fail or be wrong, as far as its small files show."""
    assert llama.converter is not None, "it was asked for with `converts`"
    modules = sorted(llama.converter.with_name("conversion").glob("*.py"))
    source = "".join(path.read_text(encoding="utf-8") for path in (llama.converter, *modules))
    config = read_config(base)
    kind = config.get("model_type")
    if (name := _class_name(base)) and f'"{name}"' not in _text_models(source):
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
    return _why_no_tokenizer(base, source)


def _check_template(invocation: Invocation, llama: LlamaCpp) -> None:
    """It takes a server's start, so a template that has passed is noted."""
    model = invocation.recipe.model
    if (template := model.chat_template or stored_template(invocation.base_model())) is None:
        return
    asked = hash_value([llama.version, template, model.chat_template_kwargs])
    if (passed := invocation.store.cache_folder("llama-templates") / asked).exists():
        return
    from xtrain_dagster.stages.quantize.gguf.template import why_unreadable

    if cause := why_unreadable(template, model.chat_template_kwargs):
        raise UsageError(
            f"model.chat_template: llama-server does not start with this chat template: {cause}. "
            "Write one that it reads, or try a newer llama.cpp."
        )
    write_atomically(passed, "")


def _text_models(converter: str) -> str:
    """Its table of them. It has another for vision towers."""
    return converter.partition("\nTEXT_MODEL_MAP")[2].partition("\n}")[0] or converter


def _class_name(weights: Weights) -> str | None:
    """The one that the converter goes by."""
    if weights.base:
        return _class_name(weights.base)
    config = json.loads(config_file(weights).read_bytes())
    names = (config.get("text_config") or {}).get("architectures") or config.get("architectures")
    return str(names[0]) if names else None


def _why_no_tokenizer(weights: Weights, converter: str) -> str | None:
    """One that is kept in another form shows only once transformers has loaded it."""
    path = local_folder(weights, with_tensors=False) / "tokenizer.json"
    if not path.is_file():
        return _why_no_tokenizer(weights.base, converter) if weights.base else None
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception:  # The library raises nothing narrower, and loading it says what is wrong.
        return None
    definition: dict[str, Any] = json.loads(tokenizer.to_str())
    if is_sentencepiece(definition) or splitting_name(definition):
        return None
    # The converter knows a tokenizer by the hash of the ids that it gives to one text.
    if (text := re.search(r"^ +chktxt = (.*)", converter, re.M)) is None:
        return None
    if sha256(str(tokenizer.encode(literal_eval(text[1])).ids).encode()).hexdigest() in converter:
        return None
    return f"llama.cpp does not know how the tokenizer of {weights.name} splits text"
