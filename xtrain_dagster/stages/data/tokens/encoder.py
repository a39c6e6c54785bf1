"""Turns as token ids: the tokenizer's own rendering, with the loss on the assistant's turns."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.recipe.schema import Model
from xtrain_dagster.stages.data.row import Message
from xtrain_dagster.stages.data.tokens.template import Span, Template, Tools, any_of

# A Unicode noncharacter. It stands in for the first character of a special token that a row
# spells, so that the row keeps its length and only the template's own tokens are special.
DISGUISE = "\ufdd0"


class Encoder:
    """Raises `values.BadRowError` for turns that the template refuses."""

    def __init__(self, tokenizer: Any, model: Model) -> None:
        if getattr(tokenizer, "backend_tokenizer", None) is None:
            raise UsageError(f"model.name: {model.name} has no fast tokenizer (tokenizer.json).")
        self.definition: str = tokenizer.backend_tokenizer.to_str()
        self._backend = _plain_copy(self.definition)
        added = self._backend.get_added_tokens_decoder().values()
        specials = sorted(token.content for token in added if token.special)
        self._special = any_of(specials)
        self._revealed = {DISGUISE + token[1:]: token for token in specials}
        self._disguised = any_of(self._revealed)
        self.template = Template(tokenizer, model.chat_template_kwargs, specials)
        bos, eos = tokenizer.bos_token_id, tokenizer.eos_token_id
        adds_bos = bos is not None and self._backend.encode("a").ids[0] == bos
        self._opening = [bos] if adds_bos else []
        self._closing = [] if eos is None else [eos]

    def conversation(
        self, messages: Sequence[Message], tools: Tools = ()
    ) -> tuple[list[int], list[bool]]:
        text, spans = self._rendered(messages, tools)
        ids, offsets = self._encode(text)
        mask = [False] * len(ids)
        replies = (message for message in messages if message["role"] == "assistant")
        for reply, (start, end) in zip(replies, spans, strict=True):
            if reply.get("weight") != 0:
                # Some tokenizers give a token of white space no width, and place it at its end.
                first = bisect_right(offsets, start, key=lambda span: span[1])
                last = bisect_left(offsets, end, key=lambda span: span[0])
                mask[first:last] = [True] * (last - first)
        return ids, mask

    def prompt(self, messages: Sequence[Message], tools: Tools = ()) -> list[int]:
        """With the generation prompt."""
        text = self.template.render(self._disguise(messages), self._disguise(tools), generate=True)
        return self._encode(text)[0]

    def reply(
        self, prompt: Sequence[Message], reply: Sequence[Message], tools: Tools = ()
    ) -> list[int]:
        """What follows `self.prompt(prompt)`, through the reply's end-of-turn token."""
        text, spans = self._rendered([*prompt, *reply], tools)
        start = spans[sum(message["role"] == "assistant" for message in prompt)][0]
        ids, offsets = self._encode(text[: spans[-1][1]])
        first = bisect_right(offsets, start, key=lambda span: span[1])
        if first and offsets[first - 1][1] != start:  # One token spans the turn's boundary.
            return self._encode(text[start : spans[-1][1]])[0]
        return ids[first:]

    def document(self, text: str) -> list[int]:
        return [*self._opening, *self._encode(self._disguise(text))[0], *self._closing]

    @cached_property
    def _literal(self) -> Any:
        """Encodes a special token's text as ordinary text."""
        backend = _plain_copy(self.definition)
        backend.encode_special_tokens = True
        return backend

    def _rendered(self, messages: Sequence[Message], tools: Tools) -> tuple[str, list[Span]]:
        messages, tools = self._disguise(messages), self._disguise(tools)
        text = self.template.render(messages, tools)
        return text, self.template.spans(text, messages, tools)

    def _disguise(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._special.sub(lambda found: DISGUISE + found[0][1:], value)
        if isinstance(value, dict):
            return {self._disguise(name): self._disguise(each) for name, each in value.items()}
        return [*map(self._disguise, value)] if isinstance(value, list | tuple) else value

    def _encode(self, text: str) -> tuple[list[int], list[Span]]:
        if DISGUISE not in text:
            encoding = self._backend.encode(text, add_special_tokens=False)
            return encoding.ids, encoding.offsets
        ids, offsets, at = [], [], 0
        for number, piece in enumerate(re.split(f"({self._special.pattern})", text)):
            revealed = self._disguised.sub(lambda found: self._revealed[found[0]], piece)
            backend = self._backend if number % 2 else self._literal
            encoding = backend.encode(revealed, add_special_tokens=False)
            ids += encoding.ids
            offsets += [(at + start, at + end) for start, end in encoding.offsets]
            at += len(piece)
        return ids, offsets


def _plain_copy(definition: str) -> Any:
    backend = Tokenizer.from_str(definition)
    backend.no_truncation()
    backend.no_padding()
    return backend
