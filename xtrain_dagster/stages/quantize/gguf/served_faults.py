"""Where llama-server, running a GGUF file, reads a prompt or stops otherwise than its source."""

import json
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from xtrain_dagster.base.errors import StageError
from xtrain_dagster.inference.tool_order import in_served_order
from xtrain_dagster.inference.tree import prefixes
from xtrain_dagster.models.stopping import ASK, RENDERING_ERRORS, REPLY, render_turns
from xtrain_dagster.stages.data import wording
from xtrain_dagster.stages.data.messages import turn
from xtrain_dagster.stages.data.row import Message, Row, with_reply, without_weights
from xtrain_dagster.stages.quantize.gguf.server import Post

AWKWARD_TEXTS = (
    "Hello",
    "I'VE paid $1,234,567.89 twice, and it's still 'pending' (ref. #00420013)...?!",
    "two  spaces,   three,\ta tab,\r\na Windows line\n\n\n  and   12 345",
    'def f(x):\n    return {"a_b": [x**2, None]}  # <b>snake_case</b> CamelCase\n\tpass',
    "Größe, déjà vu, São Paulo, İstanbul, «привет», “quoted” – 5\u00a0km² ½",
    "请重置密码。カードを紛失しました 카드 분실 مرحبا שלום नमस्ते สวัสดี",
    "👍🏽 👩\u200d👩\u200d👧 🇩🇪 a.b@example.org https://example.org/a?b=1&c=%20",
)
RULED = (turn("system", "RULED"), ASK)
ADDED_TOKENS_TRIED = 200
CHARACTERS_QUOTED = 30


@dataclass(frozen=True)
class Served:
    post: Post
    tokenizer: Any
    variables: Mapping[str, Any]
    """The chat template's. The server is started with them."""
    chat: bool
    """False for a model that continues documents, and has no template of its own."""

    def prompt_faults(self, rows: Sequence[Row]) -> Iterator[str]:
        """The first one, since a fault usually shows in every prompt."""
        tokens = self.tokenizer.added_tokens_decoder.values()
        added = [token.content for token in tokens if not token.special][-ADDED_TOKENS_TRIED:]
        texts = [*AWKWARD_TEXTS, *(f"a {text} b{text}c" for text in added)]
        texts += [row.text for row in rows if row.kind == "text"]
        chats: list[tuple[Sequence[Message], Any]] = [([turn("user", text)], ()) for text in texts]
        if self.chat:
            chats.append(([ASK, REPLY, ASK], ()))
            # Where a template drops the system turn, llama.cpp moves it, which is no fault.
            if "RULED" in render_turns(self.tokenizer, RULED, generate=True):
                chats.append((RULED, ()))
            chats += [(_prompt_of(row), row.tools) for row in rows if row.messages]
        for messages, tools in chats:
            if fault := self._prompt_fault(_tidied(messages), _composed(tools)):
                yield fault
                return

    def untidy_prompts(self, rows: Sequence[Row]) -> int:
        """How many of them are read otherwise until they are tidied."""
        prompts = [(_prompt_of(row), row.tools) for row in rows if row.messages and self.chat]
        untidy = [(messages, tools) for messages, tools in prompts if _tidied(messages) != messages]
        return sum(self._prompt_fault(*each) is not None for each in untidy)

    def stop_faults(self, stops: Sequence[int], rows: Sequence[Row]) -> Iterator[str]:
        # Asked not to stop, the server lists the tokens that it has ruled out.
        request = {"prompt": [stops[0]], "n_predict": 1, "ignore_eos": True, "cache_prompt": False}
        biases = self.post("/completion", request)["generation_settings"]["logit_bias"]
        theirs = {each["token"] for each in biases}
        name = self.tokenizer.convert_ids_to_tokens
        for token in stops:
            if token not in theirs:
                yield f"llama.cpp would not stop at the stop token {name(token)!r}"
        # It takes many tokens for stop tokens by their names, which matters if a reply has one.
        written = self._in_replies(rows)
        for token in sorted(theirs - {*stops}):
            if token in written or self._is_a_word(token):
                yield f"llama.cpp would stop at {name(token)!r}, which the model writes as text"

    def _prompt_fault(self, messages: Sequence[Message], tools: Any) -> str | None:
        try:
            own = (
                self._render(messages, tools, generate=True)
                if self.chat
                else messages[0]["content"]
            )
        except RENDERING_ERRORS:
            return None  # The model has no answer to such a conversation either.
        wanted = self.tokenizer.encode(own, add_special_tokens=not self.chat)
        request = {"messages": messages} | ({"tools": in_served_order(tools)} if tools else {})
        try:
            text = self.post("/apply-template", request)["prompt"] if self.chat else own
            found = self.post("/tokenize", {"content": text, "add_special": True})["tokens"]
        except StageError as error:
            return f"llama.cpp cannot read a prompt that the model can: {error}"
        if found == wanted:
            return None
        if found == [self.tokenizer.bos_token_id, *wanted]:
            return "llama.cpp would put a second BOS before a prompt"
        if text not in (own, own.removeprefix(self.tokenizer.bos_token or "")):
            theirs, ours = self.tokenizer.decode(found), self.tokenizer.decode(wanted)
            at = wording.shared_length(theirs, ours)
            part = slice(max(0, at - CHARACTERS_QUOTED), at + CHARACTERS_QUOTED)
            return f"llama.cpp renders the chat template as {theirs[part]!r}, not {ours[part]!r}"
        at = prefixes.shared_length(found, wanted)
        theirs, ours = (
            self.tokenizer.convert_ids_to_tokens(ids[at : at + 4]) for ids in (found, wanted)
        )
        return f"llama.cpp's token ids differ: it reads {theirs} where the model read {ours}"

    def _render(self, messages: Sequence[Message], tools: Any, *, generate: bool) -> str:
        options = {"tools": in_served_order(tools), "add_generation_prompt": generate}
        text: str = self.tokenizer.apply_chat_template(
            list(messages), tokenize=False, **options, **self.variables
        )
        return text

    def _in_replies(self, rows: Sequence[Row]) -> set[int]:
        texts = [row.text for row in rows]
        for row in rows:
            texts += [m["content"] for m in with_reply(row) if m["role"] == "assistant"]
        # In a row, a special token's text is trained as ordinary text.
        encode = partial(self.tokenizer.encode, add_special_tokens=False)
        tokens = {token for text in texts for token in encode(text, split_special_tokens=True)}
        with suppress(*RENDERING_ERRORS):  # What the template has a reply begin with.
            prompt = self._render([ASK], (), generate=True)
            if (whole := self._render([ASK, REPLY], (), generate=False)).startswith(prompt):
                tokens.update(encode(whole.removeprefix(prompt).partition("REPLIED")[0]))
        return tokens

    def _is_a_word(self, token: int) -> bool:
        """Qwen's vocabulary has `</s>` as an ordinary token, but no text is ever split into it."""
        if token in self.tokenizer.added_tokens_decoder or token >= len(self.tokenizer):
            return False
        return token in self.tokenizer.encode(
            self.tokenizer.decode(token), add_special_tokens=False
        )


def _prompt_of(row: Row) -> list[Message]:
    messages = without_weights(row.messages)
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    return messages


def _tidied(messages: Sequence[Message]) -> list[Message]:
    """llama.cpp neither joins a letter with a separate accent, nor trims every kind of space."""
    return [each | {"content": each["content"].strip()} for each in _composed(messages)]


def _composed(value: Any) -> Any:
    return json.loads(unicodedata.normalize("NFC", json.dumps(value, ensure_ascii=False)))
