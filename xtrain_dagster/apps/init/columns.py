"""Which columns of an unfamiliar table are the question and the answer."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from statistics import mean
from typing import Any

from xtrain_dagster.apps.init.extraction import EVERY_KIND
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.recipe.data import Column
from xtrain_dagster.stages.data.columns import CONTEXT, MESSAGES, PROMPT, REPLY
from xtrain_dagster.stages.data.values import BadRowError, as_text, column_name, parsed_or_text

INPUTS = {
    *PROMPT, *CONTEXT, "article", "body", "content", "description", "document", "message", "q",
    "query", "request", "review", "sentence", "source", "text", "ticket", "user", "utterance",
}  # fmt: skip
LABEL_NAMES = {"category", "class", "intent", "label", "sentiment", "tag", "team", "topic"}
OUTPUTS = {
    *REPLY, *LABEL_NAMES, "a", "assistant", "reply", "resolution", "solution", "summary", "target",
    "translation",
}  # fmt: skip
DATE = re.compile(r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}([ T].{0,24})?")
ID_WORDS = {"id", "uid", "uuid", "guid", "identifier", "pk"}
COUNTERS = {"#", "idx", "index", "line", "no", "nr", "num", "number", "row", "unnamed", "0"}
CODE_WORDS = {*COUNTERS, "case", "issue", "key", "ref", "reference", "ticket"} - {"0"}
"""These name an id only over values that look like ids."""
CODE = re.compile(r"(?=.*\d)[\w#./:-]{1,64}")
SERIAL = re.compile(r"([A-Za-z]{1,8}[-_]|#)\d+|[0-9a-fA-F-]{32,36}")
GLUED_ID = re.compile(r"\w{3,}(?<!pa)(?<!val)id")
TURN = re.compile(r'"(role|from|author)": "(user|human)"', re.IGNORECASE)
LONGEST_NAME, MOST_NAME_WORDS = 40, 3


@dataclass(frozen=True)
class Values:
    name: str
    texts: list[str]
    """Those that are not blank."""

    @property
    def words(self) -> list[str]:
        """Of its name, however that is spelt: ticket_id, ticketId, Ticket-ID or ticketid."""
        spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", self.name)
        words = re.findall(r"[^\W_]+|#", spaced.casefold())
        if words and GLUED_ID.fullmatch(words[-1]) and all(map(CODE.fullmatch, self.texts[:20])):
            return [*words[:-1], words[-1].removesuffix("id"), "id"]
        return words

    @property
    def is_id(self) -> bool:
        words = self.words or [""]
        if ID_WORDS & {words[0], words[-1]}:
            return True
        if self.is_label or words[0] in OUTPUTS or not all(map(CODE.fullmatch, self.texts)):
            return False
        is_named = bool(CODE_WORDS & {words[0], words[-1]})
        return is_named or all(map(SERIAL.fullmatch, self.texts)) or self._counts_up

    @property
    def _counts_up(self) -> bool:
        if not all(text.isdecimal() for text in self.texts):
            return False
        return all(int(b) - int(a) == 1 for a, b in pairwise(self.texts))

    @property
    def is_label(self) -> bool:
        return len(set(self.texts)) <= len(self.texts) / 2

    @property
    def is_prose(self) -> bool:
        return mean(map(len, self.texts)) >= 12

    @property
    def is_document(self) -> bool:
        return column_name(self.name) == "text" and mean(map(len, self.texts)) >= 500

    @property
    def holds_turns(self) -> bool:
        first = self.texts[0]
        if column_name(self.name) in MESSAGES and first.startswith("[{"):
            return True
        return first.startswith(("[", "{")) and bool(TURN.search(first))

    @property
    def holds_structures(self) -> bool:
        return all(isinstance(parsed_or_text(text), list | dict) for text in self.texts[:20])

    @property
    def is_bookkeeping(self) -> bool:
        """An id, a date, an address or a constant, from which there is nothing to learn."""
        words = column_name(self.name).split("_")
        return (
            self.is_id
            or words[-1] in ("", "index", "url")
            or words[0] == "unnamed:"
            or len(set(self.texts)) == 1
            or all(DATE.fullmatch(text) for text in self.texts)
        )

    def is_named(self, names: set[str]) -> bool:
        last = "".join(self.words[-1:])
        return bool({column_name(self.name), last, last.removesuffix("s")} & names)


def tabulate(records: Iterable[Mapping[Any, Any]]) -> list[Values]:
    columns: dict[str, list[str]] = {}
    for record in records:
        for name, value in record.items():
            texts = columns.setdefault(str(name), [])
            with suppress(BadRowError):  # What is not text is neither a question nor an answer.
                if text := as_text(value).strip():
                    texts.append(text)
    return [Values(name, texts) for name, texts in columns.items()]


def has_no_header(columns: list[Values]) -> bool:
    """Whether the names look like one more row: a sentence, or one of the column's own labels."""
    names = [each for each in columns if len(each.name.split()) <= MOST_NAME_WORDS]
    if len(columns) == 1 and not names:
        return True
    has_input = any(each.is_named(INPUTS) and each.name not in each.texts for each in names)
    has_output = any(column_name(c.name) in OUTPUTS and c.name not in c.texts for c in names)
    return not (has_input or has_output) and any(
        len(each.name) > LONGEST_NAME or each.name.endswith("?") or each.name in each.texts
        for each in columns
    )


def useful_columns(columns: list[Values]) -> list[Values]:
    if [each.name for each in columns] == ["text"]:  # A text file, even of one paragraph.
        return columns
    return [each for each in columns if not each.is_bookkeeping]


def guess_columns(columns: list[Values], place: str) -> dict[Column, str]:
    """`input` and `output`, or `text` alone. Where two choices are as likely, it asks."""
    guessed = _likeliest(columns, place)
    given = guessed.get("input", guessed.get("text"))
    if any(each.name == given and each.holds_structures for each in columns):
        raise UsageError(
            f"{place}: {given!r} holds lists or objects in no known row format, and xtrain reads "
            "text, not token ids. To learn from it as JSON, name it with --input, and the answers "
            "with --output."
        )
    return guessed


def _likeliest(columns: list[Values], place: str) -> dict[Column, str]:
    useful = useful_columns(columns)
    outputs = [each for each in useful if each.is_named(OUTPUTS)]
    others = [each for each in useful if each not in outputs]
    inputs = [each for each in others if each.is_named(INPUTS)]
    if len(useful) == 1 and useful[0].is_prose:
        return {"text": useful[0].name}
    if not outputs and len(documents := [each for each in inputs if each.is_document]) == 1:
        return {"text": documents[0].name}
    if len(useful) == 2 and len(inputs) != 1 and len(outputs) != 1:
        half = max(len(each.texts) for each in useful) / 2  # The answers may be mostly blank.
        first, second = sorted(useful, key=lambda each: (len(each.texts) < half, each.is_label))
        return {"input": first.name, "output": second.name}
    if len(useful) == 2:
        inputs = inputs if len(inputs) == 1 else others
        outputs = [each for each in useful if each not in inputs]
    if len(inputs) == len(outputs) == 1:
        return {"input": inputs[0].name, "output": outputs[0].name}
    # Without a header they are a row, whose values cannot be told once they are cut.
    shown = EVERY_KIND.texts([each.name for each in columns[:20]])
    names = ", ".join(repr(name[:LONGEST_NAME]) for name in shown) or "none"
    lack = "" if outputs else ", and by their names no answers"
    raise UsageError(
        f"{place}: cannot tell which columns to learn from. It has {names}{lack}. Name them with "
        "--input and --output or, for plain text, with --method cpt --input."
    )
