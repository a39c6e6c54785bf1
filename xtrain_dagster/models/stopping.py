"""The tokens at which a model stops writing. Training, scoring and serving all take them here."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from xtrain_dagster.models.hub import local_folder
from xtrain_dagster.models.weights import Weights

GENERATION_CONFIG = "generation_config.json"
RENDERING_ERRORS = (TemplateError, TypeError, ValueError, LookupError)

# Made-up turns, whose words are then looked for in what a template makes of them.
ASK = {"role": "user", "content": "ASKED"}
REPLY = {"role": "assistant", "content": "REPLIED"}
FUNCTION = {"name": "CALLED", "arguments": {"a": "ARGUED"}}
CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "abcdefghi", "type": "function", "function": FUNCTION}],
}
RESULT = {"role": "tool", "content": "RESULTED", "tool_call_id": "abcdefghi"}
TOOL = {
    "type": "function",
    "function": {
        "name": "OFFERED",
        "description": "c",
        "parameters": {"type": "object", "properties": {}},
    },
}

Render = Callable[..., str]
"""Takes messages, tools and whether to add the generation prompt. Empty if the template refuses."""


@dataclass(frozen=True)
class Endings:
    """The text of the token that ends an assistant's turn. Empty if no token can."""

    reply: str
    call: str
    replaced: str = ""
    """The plain text with which the template ends a turn, where EOS has to stand in for it."""


def stop_tokens(weights: Weights, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The model's own, and those that end a turn in its template: a base model lacks them."""
    endings, added = turn_endings(tokenizer), tokenizer.get_added_vocab()
    trained = [added.get(endings.reply), added.get(endings.call)]
    # A config may keep its class's default id, which in this vocabulary is an ordinary word.
    declared = [token for token in _declared(weights) if token in added.values()]
    tokens = [*declared, *trained, tokenizer.eos_token_id]
    return [token for token in dict.fromkeys(tokens) if token is not None]


def turn_endings(tokenizer: PreTrainedTokenizerBase, render: Render | None = None) -> Endings:
    render = render or partial(render_turns, tokenizer)
    tokens = any_of(token for token in tokenizer.get_added_vocab() if token.strip())
    closing = render([ASK, REPLY]).rpartition("REPLIED")[2]
    between = render([ASK, REPLY, ASK], (), True).partition("REPLIED")[2].partition("ASKED")[0]
    after_call = render([ASK, CALL], [TOOL]).partition("ARGUED")[2]

    if found := tokens.findall(closing):
        # The last that is written whatever follows: an earlier one may end a thought as well.
        always = [a for a, b in zip(found, tokens.findall(between), strict=False) if a == b]
        opens_next_turn = closing == render([ASK], (), True).rpartition("ASKED")[2]
        reply = always[-1] if always and not opens_next_turn else found[0]
        in_call = tokens.findall(after_call)
        return Endings(reply, in_call[-1] if in_call and reply not in in_call else reply)
    if not closing.strip() and (role := tokens.match(between.lstrip())):
        # As in GLM, the model ends its turn by opening the next speaker's.
        answered = render([ASK, CALL, RESULT], [TOOL], True).partition("ARGUED")[2]
        tool = tokens.match(answered[len(after_call) :].lstrip())
        return Endings(role[0], (tool or role)[0])
    end = tokenizer.eos_token or ""
    return Endings(end, end, replaced=closing)


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Of two that begin at one place, it matches the longer."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def _declared(weights: Weights) -> list[int]:
    tokens = _declared(weights.base) if weights.base else []
    folder = local_folder(weights, with_tensors=False)
    for path in (folder / GENERATION_CONFIG, folder / "config.json"):
        config = json.loads(path.read_bytes()) if path.is_file() else {}
        for section in (config, config.get("text_config") or {}):
            if (own := section.get("eos_token_id")) is not None:
                return tokens + (own if isinstance(own, list) else [own])
    return tokens


def render_turns(
    tokenizer: Any,
    messages: Sequence[dict[str, Any]],
    tools: Sequence[dict[str, Any]] = (),
    generate: bool = False,
) -> str:
    in_parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
    for turns in (messages, in_parts):
        try:
            text: str = tokenizer.apply_chat_template(
                turns, tools=tools or None, add_generation_prompt=generate, tokenize=False
            )
        except RENDERING_ERRORS:
            continue
        if "ASKED" in text:
            return text
    return ""
