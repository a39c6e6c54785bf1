"""A chat template, and what rendering a few made-up turns shows about it."""

import re
from collections.abc import Iterable, Mapping, Sequence
from importlib.resources import files
from typing import Any

from jinja2 import TemplateError

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.stages.data.messages import turn
from xtrain_dagster.stages.data.row import Message
from xtrain_dagster.stages.data.values import BadRowError
from xtrain_dagster.stages.data.wording import shared_length

Tools = Sequence[dict[str, Any]]
Span = tuple[int, int]

_ASK, _REPLY = turn("user", "ASKED"), turn("assistant", "REPLIED")
_CALL = {"name": "CALLED", "arguments": {"a": "b"}}
_CALLING = {
    **turn("assistant", ""),
    "tool_calls": [{"id": "abcdefghi", "type": "function", "function": _CALL}],
}
_TOOL = {
    "type": "function",
    "function": {
        "name": "OFFERED",
        "description": "c",
        "parameters": {"type": "object", "properties": {}},
    },
}
_MARKED = turn("assistant", "\ufdd1")
_TOOLS_PREAMBLE = files(__package__).joinpath("tools.jinja").read_text("utf-8")
_SYSTEM_PREAMBLE = files(__package__).joinpath("system.jinja").read_text("utf-8")


class Template:
    def __init__(self, tokenizer: Any, variables: Mapping[str, Any], specials: list[str]) -> None:
        self.tokenizer, self.variables = tokenizer, variables
        self.own: str = tokenizer.get_chat_template()
        self.own_for_tools: str = tokenizer.get_chat_template(tools=[_TOOL])
        self.lacks_system = self.lacks_tools = False
        try:
            self.sample = self.render([_ASK, _REPLY])
        except BadRowError as error:
            raise UsageError(f"model.chat_template: {error}.") from None
        if "REPLIED" not in self.sample or "ASKED" not in self.sample:
            raise UsageError("model.chat_template leaves out the user's or the assistant's text.")
        self.lacks_system = "RULED" not in self._attempt([turn("system", "RULED"), _ASK])
        calling = self._attempt([_ASK, _CALLING], [_TOOL])
        self.lacks_tools = "CALLED" not in calling or "OFFERED" not in calling
        reasoned = self._attempt([_ASK, {**_REPLY, "reasoning_content": "REASONED"}])
        self.lacks_reasoning = "REASONED" not in reasoned

        asked, prompted = self._attempt([_ASK]), self._attempt([_ASK], generate=True)
        self.generation_prompt = prompted[len(asked) :] if prompted.startswith(asked) else ""
        earlier = self._attempt([_ASK, _REPLY, _ASK, _REPLY])[len(asked) :]
        header = earlier[: shared_length(self.generation_prompt, earlier)]
        # Rows cannot spell a special token, so a header that has one marks turns beyond doubt.
        self.header = header if any(token in header for token in specials) else None

        closing, after_call = self.sample.rpartition("REPLIED")[2], calling.rpartition("CALLED")[2]
        self.end_of_turn: str = _first(specials, closing) or closing.strip()
        """The text that closes an assistant's turn. Generation should stop there."""
        endings = [self.end_of_turn]
        if self.end_of_turn:  # Some close the last turn with one token, and the rest with another.
            endings.append(_first(specials, earlier.partition("REPLIED")[2].partition("ASKED")[0]))
        if not self.lacks_tools and not (self.end_of_turn and self.end_of_turn in after_call):
            endings.append(_first(specials, after_call, last=True))
        self._ending = any_of(filter(None, endings))

    def source(self, *, has_tools: bool, has_system: bool) -> str:
        """The model's own template, after what fills in the parts it lacks and the rows need."""
        fills_tools = has_tools and self.lacks_tools
        fills_system = (has_system or fills_tools) and self.lacks_system
        source = self.own_for_tools if has_tools and not fills_tools else self.own
        if fills_system:
            source = _SYSTEM_PREAMBLE + source
        return _TOOLS_PREAMBLE + source if fills_tools else source

    def render(self, messages: Sequence[Message], tools: Tools = (), generate: bool = False) -> str:
        has_tools = bool(tools) or any("tool_calls" in m or m["role"] == "tool" for m in messages)
        has_system = bool(messages) and messages[0]["role"] == "system"
        try:
            return self.tokenizer.apply_chat_template(
                list(messages),
                tools=list(tools) or None,
                chat_template=self.source(has_tools=has_tools, has_system=has_system),
                add_generation_prompt=generate,
                tokenize=False,
                **self.variables,
            )
        except (TemplateError, TypeError, ValueError, LookupError) as error:
            raise BadRowError(f"the chat template cannot render it: {error}") from None

    def spans(self, text: str, messages: Sequence[Message], tools: Tools) -> list[Span]:
        """For each assistant's turn, from after its header through its end-of-turn token."""
        replies = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
        if not (self.header and self.end_of_turn and text.count(self.header) == len(replies)):
            return [self._span_by_difference(text, messages, tools, index) for index in replies]
        starts = [found.start() for found in re.finditer(re.escape(self.header), text)]
        spans = []
        for index, start, limit in zip(replies, starts, [*starts[1:], len(text)], strict=False):
            prefilled = text.startswith(self.generation_prompt, start)
            start += len(self.generation_prompt if prefilled else self.header)
            if ending := self._ending.search(text, start, limit):
                spans.append((start, ending.end()))
            else:
                spans.append(self._span_by_difference(text, messages, tools, index))
        return spans

    def _span_by_difference(
        self, text: str, messages: Sequence[Message], tools: Tools, index: int
    ) -> Span:
        """Finds a turn as what changes when it is replaced. It costs a rendering for each turn."""
        other = self.render([*messages[:index], _MARKED, *messages[index + 1 :]], tools)
        start = shared_length(text, other)
        end = len(text) - shared_length(text[start:][::-1], other[start:][::-1])
        before = self._attempt(messages[:index], tools, generate=True)
        if before and text.startswith(before) and len(before) <= start:
            start = len(before)
        if index + 1 < len(messages):
            # Gemma 4 writes a tool's result inside the turn that called it.
            marked = messages[index + 1] | {"content": _MARKED["content"]}
            other = self.render([*messages[: index + 1], marked, *messages[index + 2 :]], tools)
            if (following := shared_length(text, other)) < end:
                ending = self._ending.search(text, start, following)
                return start, ending.end() if ending else following
        ending = self._ending.search(text, max(start, end - 16))
        return start, max(end, ending.end()) if ending else end

    def _attempt(
        self, messages: Sequence[Message], tools: Tools = (), generate: bool = False
    ) -> str:
        try:
            return self.render(messages, tools, generate)
        except BadRowError:
            return ""


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Of two that begin at one place, it matches the longer."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def _first(tokens: Sequence[str], text: str, *, last: bool = False) -> str:
    found = any_of(tokens).findall(text)
    return found[-1 if last else 0] if found else ""
