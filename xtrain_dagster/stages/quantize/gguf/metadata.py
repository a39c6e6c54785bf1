"""The metadata in which llama.cpp has to differ from what its converter would write."""

import json
import re
from collections.abc import Sequence
from typing import Any

from pydantic import JsonValue

from xtrain_dagster.models.stopping import ASK, render_turns, turn_endings
from xtrain_dagster.stages.quantize.gguf.splitting import is_sentencepiece, splitting_name
from xtrain_dagster.stages.quantize.gguf.template import with_tools_defined

Metadata = dict[str, str | int | bool]

PREFIX = "tokenizer.ggml."
TEMPLATE = "tokenizer.chat_template"
LEADING_SPACE = "{{ ' ' }}"
STOP_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")
"""All the room that the format has. llama.cpp also stops at tokens that it knows by name."""
PHI3_TOKENS = {"<unk>", "<s>", "</s>", "<|endoftext|>"}


def definition_of(tokenizer: Any) -> dict[str, Any]:
    """As it is loaded: a tokenizer's class may replace what its file says."""
    definition: dict[str, Any] = json.loads(tokenizer.backend_tokenizer.to_str())
    return definition


def wanted_metadata(tokenizer: Any, stops: Sequence[int], *, chat: bool) -> Metadata:
    """Without `chat`, the model continues documents."""
    definition = definition_of(tokenizer)
    endings, added = turn_endings(tokenizer), tokenizer.get_added_vocab()
    trained = [added[text] for text in (endings.reply, endings.call) if text in added]
    # The first is also what a template gets as `eos_token`.
    ordered = dict.fromkeys([tokenizer.eos_token_id, *trained, *stops])
    own: Metadata = dict(zip(STOP_KEYS, ordered, strict=False))
    own |= {"add_bos_token": _adds_bos(tokenizer, chat), "add_eos_token": False}
    if tokenizer.bos_token_id is not None:
        own["bos_token_id"] = tokenizer.bos_token_id
    if name := splitting_name(definition):
        own["pre"] = name
    if is_sentencepiece(definition):
        own["add_space_prefix"] = _adds_space(tokenizer, chat)
    general: Metadata = {"general.name": _name(definition), TEMPLATE: _template(tokenizer, chat)}
    return general | {PREFIX + key: each for key, each in own.items()}


def template_defaults(tokenizer: Any) -> dict[str, JsonValue]:
    """llama-server sets these variables, so it must be told what the template has without them."""
    template, defaults = tokenizer.get_chat_template(), dict[str, JsonValue]()
    candidates: dict[str, list[JsonValue]] = {
        "date_string": re.findall(r"""set date_string = ["']([^"']+)["']""", template),
        "enable_thinking": [False],
    }

    def render(**variables: JsonValue) -> str:
        options = {"add_generation_prompt": True, "tokenize": False}
        return str(tokenizer.apply_chat_template([ASK], **options, **variables))

    for name, theirs in (("date_string", "today"), ("enable_thinking", True)):
        if name in template and render(**{name: theirs}) != (plain := render()):
            for value in candidates[name]:
                if render(**{name: value}) == plain:
                    defaults[name] = value
    return defaults


def _template(tokenizer: Any, chat: bool) -> str:
    """A tokenizer may put a space only before a prompt's first word, which llama.cpp cannot."""
    template = with_tools_defined(tokenizer.get_chat_template())
    prompt = render_turns(tokenizer, [ASK], generate=True)
    gains_space = "".join(tokenizer.tokenize(prompt)).startswith("▁") and not prompt.startswith(
        (" ", "▁")
    )
    if chat and gains_space and not _adds_space(tokenizer, chat):
        return LEADING_SPACE + template
    return template


def _adds_bos(tokenizer: Any, chat: bool) -> bool:
    """llama.cpp puts it before every prompt, in place of the template's. So both must have it."""
    if tokenizer.bos_token is None or tokenizer.encode("a")[0] != tokenizer.bos_token_id:
        return False
    return not chat or render_turns(tokenizer, [ASK], generate=True).startswith(tokenizer.bos_token)


def _adds_space(tokenizer: Any, chat: bool) -> bool:
    """A conversation's text follows a special token, where some tokenizers add none."""
    ids = tokenizer.encode(f"{tokenizer.eos_token}a" if chat else "a", add_special_tokens=False)
    return "▁" in "".join(tokenizer.convert_ids_to_tokens(ids[1:] if chat else ids))


def _name(definition: dict[str, Any]) -> str:
    """Only by this name does llama.cpp let special tokens swallow the space after them."""
    tokens = definition["added_tokens"]
    swallows = any(token["rstrip"] for token in tokens)
    if swallows and PHI3_TOKENS.issubset(token["content"] for token in tokens):
        return "Phi-3, trained with xtrain"
    return "Trained with xtrain"
