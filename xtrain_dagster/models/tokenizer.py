"""The tokenizer, set up the same way for training, evaluation and serving."""

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from xtrain_dagster.base.errors import UsageError, cause_of
from xtrain_dagster.models.added_tokens import control_tokens, make_plain, users_tokens
from xtrain_dagster.models.config import read_settings
from xtrain_dagster.models.hub import local_folder
from xtrain_dagster.models.stopping import stop_tokens
from xtrain_dagster.models.stored_template import stored_template, template_in
from xtrain_dagster.models.weights import Weights
from xtrain_dagster.recipe.schema import Model

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
CHATML_WITH_EOS = CHATML.replace("'<|im_end|>", "eos_token + '")
"""For a vocabulary without `<|im_end|>`. Spelt out in pieces, it would never stop generation."""
VOCABULARY_FILES = ("tokenizer*", "vocab.*", "*.model", "*.tiktoken", "tekken.json")
FEWEST_TOKENS = 4
MOST_SPARE_ROWS, MOST_SPARE_SHARE = 1024, 0.2
"""Makers pad the embeddings to a round size, which leaves rows with no token."""


def load_tokenizer(weights: Weights, model: Model) -> PreTrainedTokenizerBase:
    """With the recipe's chat template, or else the model's own, or else ChatML."""
    tokenizer, config = _stored_tokenizer(weights), _language_config(weights)
    _check_size(tokenizer, config.get("vocab_size"), weights.name)
    own = tokenizer.chat_template = tokenizer.chat_template or stored_template(weights)
    users = users_tokens(tokenizer, stop_tokens(weights, tokenizer))
    wanted = model.chat_template
    # A checkpoint's template is the recipe's, after what training put in front of it.
    if wanted and not (isinstance(own, str) and own.endswith(wanted) and own.startswith("{#- For")):
        if own != wanted:  # It says how to read the replies of the template that is replaced.
            tokenizer.response_template = None
        own = wanted
    has_chatml = "<|im_end|>" in tokenizer.get_added_vocab()
    tokenizer.chat_template = own or (CHATML if has_chatml else CHATML_WITH_EOS)
    if tokenizer.eos_token is None and (stops := stop_tokens(weights, tokenizer)):
        tokenizer.eos_token = tokenizer.convert_ids_to_tokens(stops[0])
    # A scaling study's tokenizer has no model yet, and its documents need no end.
    if tokenizer.eos_token is None and "model_type" in config:
        raise UsageError(
            f"The tokenizer of {weights.name} has no end token, and neither the model's config nor "
            "its chat template names one, so it could never stop. Set eos_token in its "
            "tokenizer_config.json."
        )
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    if users and tokenizer.is_fast:  # The recipe's template may have made control tokens of some.
        make_plain(tokenizer, users - control_tokens(tokenizer))
    return tokenizer


def _stored_tokenizer(weights: Weights) -> PreTrainedTokenizerBase:
    """An adapter that was saved without one has its base's."""
    folder = local_folder(weights, with_tensors=False)
    if weights.base and not _has_vocabulary(folder):
        tokenizer = _stored_tokenizer(weights.base)
        tokenizer.chat_template = template_in(folder) or tokenizer.chat_template
        return tokenizer
    missing = UsageError(
        f"{weights.name} has no tokenizer that transformers reads. Put the tokenizer.json and "
        "tokenizer_config.json of the model that it was made from in its folder."
    )
    if not (folder / "tokenizer.json").is_file():
        _prepare_sentencepiece()
    try:
        # Mistral's own package, where it is installed, would give one with no chat template.
        tokenizer = AutoTokenizer.from_pretrained(
            folder, trust_remote_code=weights.trust_remote_code, mistral_format=False
        )
    except Exception as error:  # The tokenizers library raises nothing narrower.
        if not _has_vocabulary(folder):
            raise missing from None
        cause = cause_of(error)
        raise UsageError(f"Cannot load the tokenizer of {weights.name}: {cause}") from None
    # Without its files, transformers makes one of a few special tokens, and says nothing.
    if len(tokenizer) - len(tokenizer.added_tokens_decoder) < FEWEST_TOKENS:
        raise missing
    return tokenizer


def _prepare_sentencepiece() -> None:
    """Its schema may need a newer protobuf than Dagster allows, and transformers has a copy."""
    if find_spec("sentencepiece") is None:
        return
    try:
        import_module("sentencepiece.sentencepiece_model_pb2")
    except Exception:  # Only a recent protobuf has the error's class.
        schema = import_module("transformers.utils.sentencepiece_model_pb2_new")
        vars(import_module("sentencepiece"))["sentencepiece_model_pb2"] = schema


def _check_size(tokenizer: PreTrainedTokenizerBase, rows: int | None, name: str) -> None:
    """Added tokens may lack rows, since the model is given those when it is loaded."""
    if not rows:
        return
    added, spare = tokenizer.added_tokens_decoder, rows - len(tokenizer)
    lacks_rows = any(number not in added for number in range(rows, len(tokenizer)))
    if lacks_rows or spare > max(MOST_SPARE_ROWS, MOST_SPARE_SHARE * rows):
        raise UsageError(
            f"The tokenizer of {name} has {len(tokenizer):,} tokens, and the model has {rows:,}, "
            "so it is another model's. Put the tokenizer that the model was trained with in its "
            "folder."
        )


def _language_config(weights: Weights) -> dict[str, Any]:
    if weights.base:
        return _language_config(weights.base)
    config = read_settings(local_folder(weights, with_tensors=False) / "config.json")
    return config | (config.get("text_config") or {})


def _has_vocabulary(folder: Path) -> bool:
    names = {path.name for pattern in VOCABULARY_FILES for path in folder.glob(pattern)}
    return bool(names - {"tokenizer_config.json"})
