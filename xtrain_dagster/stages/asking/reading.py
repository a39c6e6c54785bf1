"""What a server's client gets of the text that a reasoning model writes."""

import copy
import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from transformers.utils.chat_parsing import parse_response

from xtrain_dagster.inference.engine import Tokens
from xtrain_dagster.models.stopping import ASK, CALL, FUNCTION, TOOL
from xtrain_dagster.stages.data.eval_sets.answers import THINK, THINK_END, final_answer, read_calls
from xtrain_dagster.stages.data.tokens.responses import (
    PARSING_ERRORS,
    has_reasoning,
    response_template,
)
from xtrain_dagster.stages.data.tokens.turns import TurnWriter
from xtrain_dagster.stages.data.values import BadRowError

PROMPT_TOKENS = 16
"""Enough of a prompt's end to tell whether it has begun the reasoning."""
REASONING_TOKENS = 4096
"""What a model that reasons gets beyond the tokens of its answer."""
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


class ReplyReader:
    def __init__(self, writer: TurnWriter) -> None:
        self.writer, self.tokenizer = writer, writer.template.tokenizer
        self.template = getattr(self.tokenizer, "response_template", None)
        if self.template is None and has_reasoning(writer):
            self.template = response_template(writer)

    @property
    def reasons(self) -> bool:
        fields = self.template["fields"] if self.template else {}
        return any(name in fields for name in REASONING_FIELDS)

    def thinks_after(self, generation_prompt: str) -> bool:
        template, is_off = self.writer.template, self.writer.thinking.is_off(generation_prompt)
        if "enable_thinking" in template.own:
            is_off = is_off or template.variables.get("enable_thinking") is False
        return self.reasons and not is_off

    @cached_property
    def of_calls(self) -> "ReplyReader | None":
        """A reader of the calls that the chat template writes, if their form is a known one."""
        if self._reads_own_call():
            return self
        reader = copy.copy(self)
        reader.template = response_template(self.writer, reasons=self.reasons)
        return reader if reader._reads_own_call() else None

    def read(self, text: str, prompt: Tokens, tools: Sequence[dict[str, Any]] = ()) -> str:
        """With any reasoning in `<think>` tags and any calls in Hermes's, whatever the model's own.

        `text` has its special tokens, if there is a template to read it by.
        """
        return self._read(text, self.tokenizer.decode(prompt[-PROMPT_TOKENS:]), tools)

    def _reads_own_call(self) -> bool:
        try:
            (turn,) = self.writer.turns([ASK, CALL], [TOOL])
        except BadRowError:
            return False
        text = turn.reply.removesuffix(self.writer.endings.call)
        if self.template is None:  # It would be decoded without its special tokens.
            for token in self.tokenizer.added_tokens_decoder.values():
                text = text.replace(token.content, "") if token.special else text
        answer = final_answer(self._read(text, turn.prompt, [TOOL]))
        return read_calls(answer, [TOOL]) == [(FUNCTION["name"], FUNCTION["arguments"])]

    def _read(self, text: str, prefix: str, tools: Sequence[dict[str, Any]]) -> str:
        as_it_is = THINK + text if prefix.rstrip().endswith(THINK) else text
        if self.template is None:
            return as_it_is
        try:
            reply = parse_response(text, self.template, prefix=prefix, tools=list(tools))
            calls = [call["function"] for call in reply.get("tool_calls", ())]
        except PARSING_ERRORS:  # A call that is malformed, or cut short.
            return as_it_is
        reasoning = next(filter(None, map(reply.get, REASONING_FIELDS)), "")
        parts = [f"{THINK}{reasoning}{THINK_END}" if reasoning else "", reply.get("content", "")]
        parts += [f"<tool_call>{json.dumps(c, ensure_ascii=False)}</tool_call>" for c in calls]
        return "".join(parts)
