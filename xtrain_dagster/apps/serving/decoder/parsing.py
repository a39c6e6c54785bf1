"""Telling content, reasoning and tool calls apart as they are written, by the gate's template."""

import json
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from transformers.utils.chat_parsing import ResponseParser

from xtrain_dagster.inference.pieces import Logprob, Piece
from xtrain_dagster.stages.asking.reading import REASONING_FIELDS
from xtrain_dagster.stages.data.eval_sets.answers import THINK_END
from xtrain_dagster.stages.data.tokens.responses import PARSING_ERRORS, ResponseTemplate
from xtrain_dagster.stages.data.tokens.template import Tools

CALLS = "tool_calls"

Events = list[dict[str, Any]]


class PieceParser:
    def __init__(self, template: ResponseTemplate | None, prompt: str, tools: Tools = ()) -> None:
        """With a template the text must have its special tokens. Without, it is all content."""
        self._fields = template["fields"] if template else {}
        self._parser = ResponseParser(template, prompt, tools=[*tools]) if template else None
        self._text, self._given = "", 0
        """All that was written, and where the last piece of it ends."""
        self._logprobs = deque[tuple[int, int, tuple[Logprob, ...]]]()
        self._space: str | None = None
        """White space that may prove to end its field. None before the field's first word."""
        self._is_in_call = False

    def feed(self, text: str, logprobs: tuple[Logprob, ...] = ()) -> list[Piece]:
        self._logprobs.append((len(self._text), len(self._text) + len(text), logprobs))
        self._text += text
        return self._read(lambda parser: parser.feed(text))

    def rest(self, stop_token: str) -> list[Piece]:
        """Llama 3 closes a call only with its stop token."""
        last = stop_token if self._is_in_call else ""
        pieces = self._read(lambda parser: parser.feed(last) + parser.finalize()[1])
        return [piece for piece in pieces if (piece.kind, piece.text) != ("content", last)]

    def _read(self, parse: Callable[[ResponseParser], Events]) -> list[Piece]:
        given = self._given
        if self._parser:
            try:
                return [*self._pieces(parse(self._parser))]
            except PARSING_ERRORS:  # A call that is malformed or cut short stays text.
                self._parser = None
                if self._text[given:].lstrip().startswith(THINK_END):
                    given = self._text.index(THINK_END, given) + len(THINK_END)
        self._given = given
        return [self._content(self._text[given:])] if self._text[given:] else []

    def _pieces(self, events: Events) -> Iterator[Piece]:
        for event in events:
            field = event["field"]
            if event["type"] != "region_chunk":
                self._space = None
                self._is_in_call = event["type"] == "region_open" and field == CALLS
                if event["type"] == "region_close" and field == CALLS:
                    calls = event["value"]
                    yield from map(_call, calls if isinstance(calls, list) else [calls])
                    self._given = len(self._text)
            elif field == "content" and (text := self._trimmed(field, event["text"])):
                yield self._content(text)
            elif field in REASONING_FIELDS and (text := self._trimmed(field, event["text"])):
                self._given = self._start_of(text) + len(text)
                yield Piece("reasoning", text)

    def _trimmed(self, field: str, text: str) -> str:
        """The parser strips a field only once it is whole."""
        if not self._fields[field].get("content_args", {}).get("strip", True):
            return text
        text = text.lstrip() if self._space is None else self._space + text
        if text:
            self._space = text[len(text.rstrip()) :]
        return text.rstrip()

    def _content(self, text: str) -> Piece:
        """With the log-probabilities of its tokens, and not those of the marks before it."""
        start, own = self._start_of(text), list[Logprob]()
        self._given = start + len(text)
        while self._logprobs and self._logprobs[0][0] < self._given:
            _, end, logprobs = self._logprobs.popleft()
            if end > start:
                own += logprobs
        return Piece("content", text, (*own,))

    def _start_of(self, text: str) -> int:
        if self._text.startswith(text, self._given):
            return self._given
        return max(self._text.rfind(text), self._given)


def _call(call: dict[str, Any]) -> Piece:
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return Piece("call", text, function=name)
