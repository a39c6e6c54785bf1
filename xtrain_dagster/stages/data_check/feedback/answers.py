"""Which check a part of an answer gets: that of labels, or that of free text."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from xtrain_dagster.stages.data.eval_sets.answers import final_answer, plain_answer, read_json
from xtrain_dagster.stages.data.row import Message
from xtrain_dagster.stages.data.wrong_labels.support import FEWEST_PROMPTS, Example
from xtrain_dagster.stages.data.wrong_labels.vectors import ends_of
from xtrain_dagster.stages.data_check.feedback.floods import Group
from xtrain_dagster.stages.data_check.feedback.labels import label_groups
from xtrain_dagster.stages.data_check.feedback.texts import text_groups

WHOLE, TOOL = "", "the tool"
MOST_LABEL_FIELDS, MOST_CHARACTERS = 5, 4000


class Answered(NamedTuple):
    prompt: str
    fields: dict[str, str]
    """Those of a JSON object or a tool call, or else `WHOLE`."""


def answered(prompt: str, reply: Message, *, is_label: bool = False) -> Answered:
    text = plain_answer(final_answer(reply["content"]))
    value = None if is_label else read_json(text)
    if calls := reply.get("tool_calls"):
        value = {**calls[0]["function"]["arguments"], TOOL: calls[0]["function"]["name"]}
    fields = {
        name: each if isinstance(each, str) else json.dumps(each, ensure_ascii=False)
        for name, each in (value if isinstance(value, dict) else {WHOLE: text}).items()
    }
    cut = {name: ends_of(each, MOST_CHARACTERS) for name, each in fields.items()}
    return Answered(ends_of(prompt, MOST_CHARACTERS), cut)


def groups_of(
    new: Sequence[Answered], kinds: Sequence[str], accepted: Sequence[Answered], *, are_labels: bool
) -> Iterator[Group]:
    """None at all where the accepted rows are too few to judge by."""
    labelled = [WHOLE] if are_labels else _label_fields(accepted)

    def labels(rows: Sequence[Answered], name: str) -> list[Example]:
        return [(prompt, fields.get(name, "(none)")) for prompt, fields in rows]

    def texts(rows: Sequence[Answered]) -> list[Example]:
        return [
            (prompt, " ".join(text for name, text in fields.items() if name not in labelled))
            for prompt, fields in rows
        ]

    for name in labelled[:MOST_LABEL_FIELDS]:
        for group in label_groups(labels(new, name), kinds, labels(accepted, name)):
            yield replace(group, words=f"{group.words} (in {name[:60]!r})") if name else group
    yield from text_groups(texts(new), kinds, [each for each in texts(accepted) if each[1]])


def _label_fields(accepted: Sequence[Answered]) -> list[str]:
    """Those whose values nearly all recur. The ones with most values say most, and come first."""
    values: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for _, fields in accepted:
        for name, value in fields.items():
            values[name][value] += 1
    names = [name for name, each in values.items() if len(each) <= each.total() / FEWEST_PROMPTS]
    return sorted(names, key=lambda name: (-len(values[name]), name))
