"""One request in llama-server's words, and its reply's parts in OpenAI's."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from xtrain_dagster.apps.serving.decoder.stop_strings import StopStrings
from xtrain_dagster.apps.serving.errors import RequestError
from xtrain_dagster.apps.serving.request import ModelRequest
from xtrain_dagster.inference.engine import Tokens
from xtrain_dagster.inference.llama_client import UNPARSED
from xtrain_dagster.inference.openai_replies import ChatWriter, CompletionWriter, usage_of
from xtrain_dagster.inference.pieces import Ending, Logprob, Piece
from xtrain_dagster.inference.process import Json
from xtrain_dagster.inference.schemas.held import ANY_OBJECT

REPLACED = ("repetition_penalty", "stop", "logprobs", "top_logprobs", "response_format")
OF_CHATS = ("messages", "chat_template_kwargs", "reasoning_effort")
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
BROKEN_CHARACTER = "\N{REPLACEMENT CHARACTER}"


class ModelText(NamedTuple):
    padding: str
    """The white space that the template puts before a chat's answer."""
    bytes_of: Callable[[int], bytes]


class LlamaExchange:
    """With `tokens` it is asked for a completion of those, and so does not render the prompt.

    An answer with `stop` or `logprobs`, or one that it parses, is always read as a stream. Only
    that tells which tokens are content, and a whole reply that it cannot parse comes back raw.
    `stop` is looked for here, since its own loses text and cuts the reasoning too.
    """

    def __init__(
        self, request: ModelRequest, body: Json, tokens: Tokens | None, text: ModelText
    ) -> None:
        self._request, self._bytes_of = request, text.bytes_of
        self._padding = text.padding if request.is_chat and tokens is not None else ""
        self._writer = (ChatWriter if request.is_chat else CompletionWriter)("", body)
        stop, top = body.get("stop", []), request.top_logprobs
        self._stops = StopStrings([stop] if isinstance(stop, str) else stop)
        self._calls: dict[int, Piece] = {}
        self._unsent = self._writer.opening()
        self._is_passed_on = request.is_streamed and tokens is None and not stop and top is None
        self.is_stopped = False
        """At a stop string. Hang up then, so that the server writes no more."""
        self.body = _asked(body, tokens)
        if tokens is None:
            self.body |= STREAMED
        if stop:
            self.body |= STREAMED | {"timings_per_token": True}
        if top is not None:  # With no alternatives, it leaves out the chosen token's probability.
            self.body |= STREAMED | {"n_probs": max(1, top)}

    def translated(self, part: Json) -> Json:
        if not part.get("choices"):
            return part
        (choice,) = part["choices"]
        said = choice.get("delta") or choice.get("message") or {}
        reason = choice.get("finish_reason")
        self._note_calls(said.get("tool_calls") or [])
        if reason == "stop" and self.body.get("tool_choice") == "required" and not self._calls:
            cause = 'llama.cpp could not make this model call a tool. Send "auto".'
            raise RequestError(cause, "tool_choice", code="unsupported_value")
        if self._is_passed_on:
            return part
        self._write(self._stops.feed(self._pieces(choice, said)))
        if self._stops.is_found and not reason and "timings" in part:
            self.is_stopped = True
            return {"choices": self._last(is_cut=False), "usage": _usage(part["timings"])}
        if reason:
            return part | {"choices": self._last(reason == "length" and not self._stops.is_found)}
        return part | {"choices": self._sent() if self._request.is_streamed else []}

    def _note_calls(self, calls: list[Json]) -> None:
        for place, call in enumerate(calls):
            number, function = call.get("index", place), call.get("function", {})
            known = self._calls.get(number, Piece("call", ""))
            arguments = known.text + function.get("arguments", "")
            name = function.get("name") or known.function
            self._calls[number] = Piece("call", arguments, function=name)

    def _pieces(self, choice: Json, said: Json) -> Iterator[Piece]:
        """A token with no content, such as the stop token, has no log-probability in the reply."""
        if thought := said.get("reasoning_content"):
            yield Piece("reasoning", thought)
        text = choice.get("text") or said.get("content") or ""
        if choice.get("finish_reason") == "length":  # A stream has nothing of a cut character.
            text = text.removesuffix(BROKEN_CHARACTER)
        while text and self._padding.startswith(text[0]):
            text, self._padding = text[1:], self._padding[1:]
        if text:
            self._padding = ""
            steps = (choice.get("logprobs") or {}).get("content", ())
            yield Piece("content", text, (*map(self._logprob, steps),))

    def _logprob(self, step: Json) -> Logprob:
        best = step["top_logprobs"][: self._request.top_logprobs]
        # It gives a special token no bytes.
        others = ((bytes(t["bytes"]) or self._bytes_of(t["id"]), t["logprob"]) for t in best)
        return Logprob(bytes(step["bytes"]), step["logprob"], (*others,))

    def _write(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            self._unsent += self._writer.add(piece)

    def _last(self, is_cut: bool) -> list[Json]:
        self._write([*self._stops.rest(), *self._calls.values()])
        ending = Ending(is_cut, 0, 0)  # The usage is not read from the writer.
        if not self._request.is_streamed:
            return [*self._writer.whole(ending)["choices"]]
        self._unsent += self._writer.closing(ending)
        return self._sent()

    def _sent(self) -> list[Json]:
        chunks, self._unsent = self._unsent, []
        return [each for chunk in chunks for each in chunk["choices"]]


def _asked(body: Json, tokens: Tokens | None) -> Json:
    left_out = REPLACED if tokens is None else REPLACED + OF_CHATS
    asked = {name: value for name, value in body.items() if name not in left_out}
    asked["repeat_penalty"] = body["repetition_penalty"]
    if tokens is not None:
        asked |= {"prompt": tokens, **UNPARSED}
    if held := body.get("response_format"):
        has_schema = held["type"] == "json_schema"
        asked["json_schema"] = held["json_schema"]["schema"] if has_schema else ANY_OBJECT
    return asked


def _usage(timings: Json) -> Json:
    return usage_of(timings["cache_n"] + timings["prompt_n"], timings["predicted_n"])
