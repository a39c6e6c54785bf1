"""The tokenizer that goes with the checkpoint, so that it renders and stops as in training."""

from collections.abc import Iterator
from pathlib import Path
from typing import get_args

import pyarrow.compute as pc

from xtrain_dagster.models.config import read_config
from xtrain_dagster.models.stopping import stop_tokens
from xtrain_dagster.models.tokenizer import CHATML, CHATML_WITH_EOS
from xtrain_dagster.models.weights import Weights
from xtrain_dagster.stages.data.eval_sets.features import suite_features
from xtrain_dagster.stages.data.row import Kind
from xtrain_dagster.stages.data.shards import Split, read_groups
from xtrain_dagster.stages.data.tokens.responses import has_reasoning, response_template
from xtrain_dagster.stages.data.tokens.turns import TurnWriter

# Inside a JSON string these quotes would be escaped, so they match only the row's own structure.
FEATURES = {
    "tools": r'"tools":\[|"tool_calls":\[|"role":"tool"',
    "system": r'"role":"system"',
    "later_system": r',\{"role":"system"',
    "reasoning": r'"reasoning_content":"',
    "inline_reasoning": r'"role":"assistant","content":"(\s*<think>|([^"\\]|\\.)*</think>)',
}


def save_tokenizer(
    writer: TurnWriter, model: Weights, kind: Kind, dataset: Path, target: Path
) -> list[str]:
    """Returns notices about where the template had to be helped."""
    template, tokenizer = writer.template, writer.template.tokenizer
    has = {"text", *_features(dataset), *suite_features(dataset)}
    fills = template.fills(has)
    notices = [f"{f.notice} The saved template does the same." for f in fills if f.notice]
    if fills:
        default, for_tools = (template.source(has, offers_tools=on) for on in (False, True))
        named = {"default": default, "tool_use": for_tools}
        tokenizer.chat_template = default if default == for_tools else named
    if kind != "text":
        notices += _notices(writer, has)
        if template.own == CHATML and writer.endings.reply:
            tokenizer.eos_token = writer.endings.reply  # A base model's own is never trained on.
        reasons = has_reasoning(writer) or bool(has & {"reasoning", "inline_reasoning"})
        has_parser = getattr(tokenizer, "response_template", None) is not None
        if not has_parser and (reasons or writer.thinking.padding or _is_misread(writer, model)):
            stops = tokenizer.convert_ids_to_tokens(stop_tokens(model, tokenizer))
            tokenizer.response_template = response_template(writer, stops, reasons=reasons)
    tokenizer.save_pretrained(target)
    return notices


def _is_misread(writer: TurnWriter, model: Weights) -> bool:
    """transformers' own server parses the replies of any Qwen as ChatML, unless told otherwise."""
    is_qwen = str(read_config(model).get("model_type")).startswith("qwen")
    return is_qwen and "<|im_start|>assistant\nREPLIED<|im_end|>" not in writer.template.sample


def _notices(writer: TurnWriter, has: set[str]) -> Iterator[str]:
    template, thinking, end = writer.template, writer.thinking, writer.endings.reply
    if "reasoning" in has and not thinking.is_native:
        yield (
            "The chat template leaves out reasoning, so it is trained on before each reply, "
            f"between {thinking.opening.strip()} and {thinking.closing.strip()}."
        )
    for name in template.variables:
        if name not in template.own + template.own_for_tools:
            yield f"model.chat_template_kwargs: {name} did not apply: the template never reads it."
    if "strftime_now" in template.own and not template.variables:
        yield (
            "The chat template writes today's date. To get the same tokens on another day, "
            "fix it in model.chat_template_kwargs (often as date_string)."
        )
    if template.own == CHATML_WITH_EOS:
        yield (
            "The model has no chat template and no <|im_end|> token, so it is trained on ChatML "
            f"with {end} ending each turn."
        )
    elif end == template.tokenizer.eos_token and end not in template.sample:
        yield f"The chat template ends a reply with no token, so {end} is trained on after each."


def _features(dataset: Path) -> set[str]:
    """Of every split, since the gate must see what the server will."""
    return {
        name
        for split in get_args(Split)
        for group in read_groups(dataset, split, ["row"])
        for name, pattern in FEATURES.items()
        if pc.any(pc.match_substring_regex(group["row"], pattern)).as_py()
    }
