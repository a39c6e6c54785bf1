"""The tokenizer that goes with the checkpoint, so that it renders and stops as in training."""

from pathlib import Path

import pyarrow.compute as pc

from xtrain_dagster.models.tokenizer import CHATML, CHATML_WITH_EOS
from xtrain_dagster.stages.data.row import Kind
from xtrain_dagster.stages.data.shards import read_groups
from xtrain_dagster.stages.data.tokens.template import Template

# Inside a JSON string these quotes would be escaped, so they match only the row's own structure.
FEATURES = {
    "tools": r'"tools":\[|"tool_calls":\[|"role":"tool"',
    "system": r'"role":"system"',
    "reasoning": r'"reasoning_content":"',
}


def save_tokenizer(template: Template, kind: Kind, dataset: Path, target: Path) -> list[str]:
    """Returns notices about where the template and the rows do not fit."""
    tokenizer, notices = template.tokenizer, []
    has = _features(dataset)
    if "tools" in has and template.lacks_tools:
        notices.append(
            "The chat template has no tool calls, so they are written in <tool_call> tags, "
            "as the hermes parser reads them. The saved template does the same."
        )
    if "system" in has and template.lacks_system:
        notices.append(
            "The chat template has no system turn, so its text opens the first user's turn. "
            "The saved template does the same."
        )
    if notices:
        tokenizer.chat_template = template.source(has_tools="tools" in has, has_system=True)
    if "reasoning" in has and template.lacks_reasoning:
        notices.append("reasoning_content is not trained on: the chat template leaves it out.")
    if kind != "text" and "strftime_now" in template.own and not template.variables:
        notices.append(
            "The chat template writes today's date. To get the same tokens on another day, "
            "fix it in model.chat_template_kwargs (often as date_string)."
        )
    if kind != "text" and not template.end_of_turn:
        notices.append(
            "The chat template ends a reply with no token, so the rows do not teach the model to "
            "stop. Add one in model.chat_template."
        )
    if kind != "text" and template.own == CHATML_WITH_EOS:
        notices.append(
            "The model has no chat template and no <|im_end|> token, so it is trained on ChatML "
            f"with {tokenizer.eos_token} ending each turn."
        )
    is_fallback = template.own == CHATML and template.end_of_turn in tokenizer.get_vocab()
    if kind != "text" and is_fallback:
        tokenizer.eos_token = template.end_of_turn  # A base model's own is never trained on.
    tokenizer.save_pretrained(target)
    return notices


def _features(dataset: Path) -> set[str]:
    return {
        name
        for group in read_groups(dataset, "train", ["row"])
        for name, pattern in FEATURES.items()
        if pc.any(pc.match_substring_regex(group["row"], pattern)).as_py()
    }
