"""A person's correction as an assistant's turn, if a release could be taught to give it."""

import json
import unicodedata
from collections.abc import Callable, Sequence
from difflib import get_close_matches
from typing import Any

from xtrain_dagster.inference.answering import Answering
from xtrain_dagster.personal_data.redaction import PLACEHOLDERS
from xtrain_dagster.personal_data.redactor import Redactor
from xtrain_dagster.recipe.schema import Recipe
from xtrain_dagster.stages.data.eval_sets.answers import (
    UNREADABLE,
    final_answer,
    has_thoughts,
    plain_answer,
    read_json,
    same_json,
)
from xtrain_dagster.stages.data.messages import read_turns, turn
from xtrain_dagster.stages.data.row import Message
from xtrain_dagster.stages.data.schema_rows import SchemaRows
from xtrain_dagster.stages.data.tools import Tool
from xtrain_dagster.stages.data.values import BadFileError, BadRowError, as_text

QUOTED_CHARACTERS = 80


class CorrectionError(ValueError):
    """Its text is whole sentences, and quotes only what is redacted."""


class CorrectionCheck:
    def __init__(
        self, live: Answering | None, recipe: Recipe, redactors: Sequence[Redactor] = ()
    ) -> None:
        """The labels are those that the recipe lists now, or else the live release's."""
        listed = recipe.data.labels if isinstance(recipe.data.labels, tuple) else ()
        labels = listed or (live.labels if live else ())
        self.labels = {plain_answer(label): label.strip() for label in labels}
        self.schema: dict[str, Any] | None = live.answer_schema if live else None
        self._redactors = redactors

    def turn(
        self, given: Any, answer: Message | None = None, tools: Sequence[Tool] = ()
    ) -> Message:
        """Redacted, from a text, a JSON value or a turn. Raises CorrectionError.

        JSON gets the spacing of `answer`. `tools` are those that the prompt offered.
        """
        said = answer if answer and given is answer else self._read(given)
        is_plain = not said.get("tool_calls") and not has_thoughts(said)
        if is_plain and (label := self.labels.get(plain_answer(final_answer(said["content"])))):
            return turn("assistant", label)
        raw = said
        for redactor in self._redactors:
            (said,) = redactor.turns([said])
        if not said.get("tool_calls") and not final_answer(said["content"]).strip():
            raise CorrectionError("It is empty.")
        if self.schema is not None:
            return self._held(said, answer, was_redacted=said != raw)
        if self.labels:
            return self._label(said, is_plain=is_plain)
        offered = [tool["function"]["name"] for tool in tools]
        for name, arguments in _calls(said):
            if not isinstance(arguments, dict):
                raise CorrectionError("A tool call's arguments are not an object.")
            if name not in offered:
                raise CorrectionError(f"It calls {name!r:.80}, which the prompt did not offer.")
        return said

    def approves(self, correction: Message, answer: Message | None) -> bool:
        """Whether a correction that came as it was written surely changes nothing."""
        if self.labels:
            return self.is_same(correction, answer)
        text = json.dumps(correction)
        may_hide_a_change = self._redactors and any(each in text for each in PLACEHOLDERS.values())
        return not may_hide_a_change and self.is_same(correction, answer, _as_written)

    def is_same(
        self, correction: Message, answer: Message | None, form: Callable[[str], str] = plain_answer
    ) -> bool:
        """But for what a spreadsheet changes, by default. Reasoning counts only if it has some."""
        if answer is None or not same_json(_calls(correction), _calls(answer)):
            return False
        if has_thoughts(correction):
            names = ("content", "reasoning_content")
            return all(correction.get(name) == answer.get(name) for name in names)
        new, old = (form(final_answer(each["content"])) for each in (correction, answer))
        return new == old or (self.schema is not None and same_json(read_json(new), read_json(old)))

    def _read(self, given: Any) -> Message:
        if self._is_turn(given):
            return self._read_turn({"role": "assistant", **given})
        if isinstance(given, str):
            return turn("assistant", given.replace("\r\n", "\n").strip("\n"))
        if self.schema is not None:
            return turn("assistant", json.dumps(given, ensure_ascii=False))
        if isinstance(given, dict | list) or (isinstance(given, bool) and not self.labels):
            raise CorrectionError(
                "Give a text, or an assistant's turn. Without data.answer_schema, JSON is a text."
            )
        return turn("assistant", as_text(given))

    def _is_turn(self, given: Any) -> bool:
        if not isinstance(given, dict) or given.keys().isdisjoint(("content", "tool_calls")):
            return False
        if self.schema is None:
            return True
        return given.get("role") == "assistant" and "role" not in self.schema.get("properties", ())

    def _read_turn(self, given: Message) -> Message:
        try:
            turns = read_turns([given])
        except (BadRowError, BadFileError) as error:
            cause = error.cause if isinstance(error, BadFileError) else str(error)
            for redactor in self._redactors:
                cause = redactor.text(cause)
            raise CorrectionError(f"It is no turn: {cause.partition('. ')[0]}.") from None
        if [each["role"] for each in turns] != ["assistant"] or "weight" in turns[0]:
            raise CorrectionError("It must be one turn of the assistant's, with no weight.")
        return turns[0]

    def _held(self, said: Message, answer: Message | None, *, was_redacted: bool) -> Message:
        if said.get("tool_calls"):
            raise CorrectionError("It calls a tool, which data.answer_schema lets no answer do.")
        text, like = said["content"], [answer["content"]] if answer else []
        assert self.schema is not None
        if self.schema.get("type") == "string" and read_json(text) is UNREADABLE:
            text = json.dumps(text, ensure_ascii=False)
        try:
            rows = SchemaRows(json.dumps(self.schema), strict=True, like=like)
            return said | {"content": rows.answer(text, strict=True)}
        except BadRowError as error:
            once = " once its personal data is replaced" if was_redacted else ""
            raise CorrectionError(f"It does not fit{once}: {error}.") from None

    def _label(self, said: Message, *, is_plain: bool) -> Message:
        if not is_plain:
            raise CorrectionError("Every answer is a label alone, with no reasoning or tool call.")
        text = plain_answer(said["content"])
        if text in self.labels:
            return turn("assistant", self.labels[text])
        folded = {label.casefold(): label for label in self.labels.values()}
        near = get_close_matches(text[:QUOTED_CHARACTERS].casefold(), folded, n=1, cutoff=0)
        raise CorrectionError(
            f"There is no label {text[:QUOTED_CHARACTERS]!r}. The nearest is {folded[near[0]]!r}. "
            "A new one must first be listed in data.labels."
        )


def _as_written(text: str) -> str:
    """An indent or a no-break space may be all that was corrected."""
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n")).lstrip("\n").rstrip()


def _calls(said: Message) -> list[list[Any]]:
    functions = (call["function"] for call in said.get("tool_calls") or ())
    return [[each["name"], each["arguments"]] for each in functions]
