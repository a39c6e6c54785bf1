"""An answer's pieces as a reply of OpenAI's chat or completions route, whole or as events."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

from xtrain_dagster.inference.pieces import Ending, Logprob, Piece

Json = dict[str, Any]
LAST_EVENT = b"data: [DONE]\n\n"


class ReplyWriter(ABC):
    """Add every piece. Then send `whole`, or else the events of `opening`, `add` and `closing`."""

    PREFIX: str
    CHUNK: str

    def __init__(self, model: str, body: Mapping[str, Any]) -> None:
        self.model, self.body = model, body
        self.id, self.created = uuid.uuid4().hex, int(time.time())
        self.pieces: list[Piece] = []

    @abstractmethod
    def opening(self) -> list[Json]: ...

    @abstractmethod
    def add(self, piece: Piece) -> list[Json]: ...

    @abstractmethod
    def closing(self, ending: Ending) -> list[Json]: ...

    @abstractmethod
    def whole(self, ending: Ending) -> Json: ...

    def _reply(self, kind: str, *choices: Json) -> Json:
        full = [{"index": 0, "logprobs": None, "finish_reason": None, **each} for each in choices]
        about = {"id": f"{self.PREFIX}-{self.id}", "created": self.created, "model": self.model}
        return {**about, "object": kind, "choices": full}

    def _last_chunks(self, empty: Json, ending: Ending) -> list[Json]:
        chunks = [self._reply(self.CHUNK, empty | self._finish(ending))]
        if (self.body.get("stream_options") or {}).get("include_usage"):
            chunks.append(self._reply(self.CHUNK) | _usage(ending))
        return chunks

    def _finish(self, ending: Ending) -> Json:
        if ending.is_cut:
            return {"finish_reason": "length"}
        return {"finish_reason": "tool_calls" if self._of("call") else "stop"}

    def _of(self, kind: str) -> list[Piece]:
        return [piece for piece in self.pieces if piece.kind == kind]

    def _text(self, kind: str) -> str:
        return "".join(piece.text for piece in self._of(kind))


class ChatWriter(ReplyWriter):
    PREFIX, CHUNK = "chatcmpl", "chat.completion.chunk"

    def opening(self) -> list[Json]:
        return [self._reply(self.CHUNK, {"delta": {"role": "assistant", "content": ""}})]

    def add(self, piece: Piece) -> list[Json]:
        self.pieces.append(piece)
        choice: Json
        if piece.kind == "call":
            number = len(self._of("call")) - 1
            choice = {"delta": {"tool_calls": [{"index": number, **self._call(number, piece)}]}}
        elif piece.kind == "reasoning":
            choice = {"delta": {"reasoning_content": piece.text}}
        else:
            choice = {"delta": {"content": piece.text}, "logprobs": self._logprobs([piece])}
        return [self._reply(self.CHUNK, choice)]

    def closing(self, ending: Ending) -> list[Json]:
        return self._last_chunks({"delta": {}}, ending)

    def whole(self, ending: Ending) -> Json:
        message: Json = {"role": "assistant", "content": self._text("content")}
        if reasoning := self._text("reasoning"):
            message["reasoning_content"] = reasoning
        if calls := self._of("call"):
            message["tool_calls"] = [self._call(*each) for each in enumerate(calls)]
            message["content"] = message["content"] or None
        choice = {"message": message, "logprobs": self._logprobs(self._of("content"))}
        return self._reply("chat.completion", choice | self._finish(ending)) | _usage(ending)

    def _call(self, number: int, piece: Piece) -> Json:
        function = {"name": piece.function, "arguments": piece.text}
        return {"id": f"call_{self.id[:20]}{number}", "type": "function", "function": function}

    def _logprobs(self, pieces: list[Piece]) -> Json | None:
        if not self.body.get("logprobs"):
            return None
        return {"content": [_logprob_entry(each) for piece in pieces for each in piece.logprobs]}


class CompletionWriter(ReplyWriter):
    PREFIX, CHUNK = "cmpl", "text_completion"
    _written = 0

    def opening(self) -> list[Json]:
        return []

    def add(self, piece: Piece) -> list[Json]:
        self.pieces.append(piece)
        choice = {"text": piece.text, "logprobs": self._logprobs([piece], self._written)}
        self._written += len(piece.text)
        return [self._reply(self.CHUNK, choice)]

    def closing(self, ending: Ending) -> list[Json]:
        return self._last_chunks({"text": ""}, ending)

    def whole(self, ending: Ending) -> Json:
        choice = {"text": self._text("content"), "logprobs": self._logprobs(self.pieces, 0)}
        return self._reply(self.CHUNK, choice | self._finish(ending)) | _usage(ending)

    def _logprobs(self, pieces: list[Piece], written: int) -> Json | None:
        if self.body.get("logprobs") is None:
            return None
        prompt, offsets = self.body.get("prompt"), []
        offset = written + (len(prompt) if isinstance(prompt, str) else 0)
        for piece in pieces:
            before = b""
            for each in piece.logprobs:
                offsets.append(offset + len(before.decode(errors="ignore")))
                before += each.token
            offset += len(piece.text)
        tokens = [each for piece in pieces for each in piece.logprobs]
        return {
            "tokens": [each.text for each in tokens],
            "token_logprobs": [each.logprob for each in tokens],
            "top_logprobs": [
                {Logprob(*top).text: top[1] for top in each.top} | {each.text: each.logprob}
                for each in tokens
            ],
            "text_offset": offsets,
        }


WRITERS: dict[str, type[ReplyWriter]] = {
    "/v1/chat/completions": ChatWriter,
    "/v1/completions": CompletionWriter,
}


def as_events(chunks: Iterable[Json]) -> bytes:
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks).encode()


def _logprob_entry(logprob: Logprob) -> Json:
    def entry(each: Logprob) -> Json:
        return {"token": each.text, "logprob": each.logprob, "bytes": list(each.token)}

    return entry(logprob) | {"top_logprobs": [entry(Logprob(*top)) for top in logprob.top]}


def usage_of(read: int, written: int) -> Json:
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def _usage(ending: Ending) -> Json:
    return {"usage": usage_of(ending.prompt_tokens, ending.answer_tokens)}
