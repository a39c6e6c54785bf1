"""Rows under `data.answer_schema`. A model must learn its answers as it will have to write them."""

import json
import re
from collections.abc import Iterable
from dataclasses import replace

from xtrain_dagster.stages.data.eval_sets.answers import THINK_END
from xtrain_dagster.stages.data.row import Message, Row
from xtrain_dagster.stages.data.values import BadRowError

RESPELT = "an answer that was written anew"
"""The line in a kept row's `detail`."""
_FENCED = re.compile(r"```(?:json)?(.*)```", re.S | re.I)


class SchemaRows:
    def __init__(self, schema_text: str, *, strict: bool, like: Iterable[str] = ()) -> None:
        """Unless it is `strict`, an answer that does not fit stays as it is.

        `like` are people's answers, whose spacing a teacher's must have to match them exactly.
        """
        from xtrain_dagster.inference.schemas.writing import AnswerWriter  # It loads jsonschema.

        self._writer, self._strict = AnswerWriter(json.loads(schema_text), like), strict

    def held(self, row: Row) -> Row:
        """Raises BadRowError."""
        if row.kind == "conversation":
            return replace(row, messages=self._turns(row.messages, strict=self._strict))
        if row.kind == "prompt":  # Its answer is for the rewards, which may want something else.
            return replace(row, text=self.answer(row.text, strict=False))
        chosen = self._turns(row.chosen, strict=self._strict and row.label is not False)
        rejected = self._turns(row.rejected, strict=False)
        if rejected and rejected == chosen:
            raise BadRowError("its chosen and rejected replies are the same JSON")
        return replace(row, chosen=chosen, rejected=rejected)

    def _turns(self, turns: tuple[Message, ...], *, strict: bool) -> tuple[Message, ...]:
        held = []
        for turn in turns:
            if turn["role"] != "assistant" or turn.get("weight") == 0:
                held.append(turn)
            elif "tool_calls" in turn and strict:
                raise BadRowError("it calls a tool, which data.answer_schema lets no answer do")
            else:
                held.append(turn | {"content": self.answer(turn["content"], strict=strict)})
        return tuple(held)

    def answer(self, content: str, *, strict: bool) -> str:
        """Raises BadRowError, if `strict`."""
        answer = content
        if THINK_END in content and not content.lstrip().startswith(("{", "[", '"', "```")):
            answer = content.partition(THINK_END)[2].lstrip()
        fenced = _FENCED.fullmatch(answer.strip())
        text = (fenced[1] if fenced else answer).strip()
        try:
            return content.removesuffix(answer) + self._writer.held(text)
        except ValueError as error:
            if strict:
                raise BadRowError(f"by data.answer_schema, its answer {error}") from None
            return content
