"""Which columns of an unfamiliar table are the question and the answer."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from statistics import mean
from typing import Any

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.recipe.data import Column
from xtrain_dagster.stages.data.columns import CONTEXT, MESSAGES, PROMPT, REPLY
from xtrain_dagster.stages.data.values import as_text, column_name

INPUTS = {
    *PROMPT, *CONTEXT, "article", "body", "content", "description", "document", "message", "q",
    "query", "request", "review", "sentence", "source", "text", "ticket", "user", "utterance",
}  # fmt: skip
OUTPUTS = {
    *REPLY, "a", "assistant", "category", "class", "intent", "label", "reply", "resolution",
    "sentiment", "solution", "summary", "tag", "target", "team", "topic", "translation",
}  # fmt: skip
DATE = re.compile(r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}([ T].{0,24})?")
LONGEST_NAME, MOST_NAME_WORDS = 40, 3


@dataclass(frozen=True)
class Values:
    name: str
    texts: list[str]
    """Those that are not blank."""

    @property
    def is_label(self) -> bool:
        return len(set(self.texts)) <= len(self.texts) / 2

    @property
    def is_prose(self) -> bool:
        return mean(map(len, self.texts)) >= 12 and not self.is_bookkeeping

    @property
    def is_document(self) -> bool:
        return column_name(self.name) == "text" and mean(map(len, self.texts)) >= 500

    @property
    def holds_turns(self) -> bool:
        return column_name(self.name) in MESSAGES and self.texts[0].startswith("[{")

    @property
    def is_bookkeeping(self) -> bool:
        """An id, a date, an address or a constant, from which there is nothing to learn."""
        words = column_name(self.name).split("_")
        return (
            words[-1] in ("", "id", "uuid", "index", "url")
            or words[0] == "unnamed:"
            or len(set(self.texts)) == 1
            or all(DATE.fullmatch(text) for text in self.texts)
        )

    def is_named(self, names: set[str]) -> bool:
        last = column_name(self.name).rpartition("_")[2]
        return bool({column_name(self.name), last, last.removesuffix("s")} & names)


def tabulate(records: Iterable[Mapping[Any, Any]]) -> list[Values]:
    columns = defaultdict(list)
    for record in records:
        for name, value in record.items():
            if text := as_text(value).strip():
                columns[str(name)].append(text)
    return [Values(name, texts) for name, texts in columns.items()]


def has_no_header(columns: list[Values]) -> bool:
    """Whether the names look like one more row: a sentence, or one of the column's own labels."""
    names = [each for each in columns if len(each.name.split()) <= MOST_NAME_WORDS]
    has_input = any(each.is_named(INPUTS) for each in names)
    has_output = any(column_name(c.name) in OUTPUTS and c.name not in c.texts for c in names)
    return not (has_input or has_output) and any(
        len(each.name) > LONGEST_NAME or each.name.endswith("?") or each.name in each.texts
        for each in columns
    )


def guess_columns(columns: list[Values], place: str) -> dict[Column, str]:
    """`input` and `output`, or `text` alone. Where two choices are as likely, it asks."""
    useful = [each for each in columns if not each.is_bookkeeping]
    outputs = [each for each in useful if each.is_named(OUTPUTS)]
    others = [each for each in useful if each not in outputs]
    inputs = [each for each in others if each.is_named(INPUTS)]
    if len(useful) == 1 and useful[0].is_prose:
        return {"text": useful[0].name}
    if not outputs and len(documents := [each for each in inputs if each.is_document]) == 1:
        return {"text": documents[0].name}
    if len(useful) == 2 and len(inputs) != 1 and len(outputs) != 1:
        first, second = sorted(useful, key=lambda each: each.is_label)
        return {"input": first.name, "output": second.name}
    if len(useful) == 2:
        inputs = inputs if len(inputs) == 1 else others
        outputs = [each for each in useful if each not in inputs]
    if len(inputs) == len(outputs) == 1:
        return {"input": inputs[0].name, "output": outputs[0].name}
    names = ", ".join(repr(each.name[:LONGEST_NAME]) for each in columns[:20]) or "none"
    raise UsageError(
        f"{place}: cannot tell which columns to learn from. It has {names}. Name them with "
        "--input and --output or, for plain text, with --method cpt --input."
    )
