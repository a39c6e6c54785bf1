"""A client's request as a chat or a completion, with the gate's settings where it has none."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from xtrain_dagster.apps.serving import conversation
from xtrain_dagster.apps.serving.errors import RequestError
from xtrain_dagster.apps.serving.ids import PREFIXES, new_serial
from xtrain_dagster.apps.serving.parameters import (
    COMPLETIONS,
    LABELS,
    LLAMA,
    LOGPROBS,
    MOST_ANSWERS,
    RESPONSES,
    VLLM,
    effective,
    unsupported,
)
from xtrain_dagster.inference.engine import Tokens
from xtrain_dagster.inference.llama_command import generation_settings
from xtrain_dagster.inference.openai_messages import messages_of_input
from xtrain_dagster.inference.process import Json
from xtrain_dagster.inference.schemas.held import SchemaError, held_schema
from xtrain_dagster.releases.released import Released

# An engine would take each of these that is missing from generation_config.json, or use its own.
GREEDY = {"temperature": 0, "top_p": 1, "top_k": 0, "min_p": 0}
LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
NAMES_IN_RESPONSES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
}


@dataclass(frozen=True)
class ModelRequest:
    route: str
    given: Json
    """As the client sent it, less its nulls."""
    body: Json
    """A chat completion's, also for a response. That of a completion has a list as `prompt`."""
    prompts: tuple[Tokens, ...] = ()
    """Empty where only the engine tokenizes them."""
    serial: str = field(default_factory=new_serial, compare=False)

    @property
    def id(self) -> str:
        """Of its reply."""
        return PREFIXES[self.route] + self.serial

    @property
    def is_chat(self) -> bool:
        return self.route != COMPLETIONS

    @property
    def is_streamed(self) -> bool:
        return bool(self.body.get("stream"))

    @property
    def top_logprobs(self) -> int | None:
        """None unless it asks for log-probabilities."""
        if not self.is_chat:
            return self.body.get("logprobs")
        return self.body.get("top_logprobs", 0) if self.body.get("logprobs") else None

    def limited(self, most: int) -> "ModelRequest":
        limit = min(self.body.get("max_tokens", most), most)
        return replace(self, body=self.body | {"max_tokens": limit})


class ClientReader:
    def __init__(self, release: Released, engine: str) -> None:
        self.release, self.answering = release, release.answering
        self.engine = LABELS if self.answering.labels else engine
        folder = Path(str(release.weights.folder))
        self._template_names = conversation.template_names(folder)
        self._defaults: Json = {**GREEDY}
        if not self.answering.labels:
            penalty = generation_settings(folder).get("repetition_penalty")
            self._defaults["repetition_penalty"] = penalty or 1
            if cap := self.answering.max_new_tokens:
                self._defaults["max_tokens"] = cap + 1  # An engine counts the stop token.

    def read(self, route: str, sent: Json) -> ModelRequest:
        given = {name: value for name, value in sent.items() if value is not None}
        body = effective(route, given, self.engine)
        if limits := [body.pop(name) for name in LIMITS if name in body]:
            body["max_tokens"] = min(limits)
        if route == RESPONSES:
            body = _as_chat(body)
        body = self._completion(body) if route == COMPLETIONS else self._chat(body)
        response_format = self._response_format(body.pop("response_format", None), body)
        if response_format:
            body["response_format"] = response_format
        self._require_held(route, body)
        if body.get("top_p") == 0:  # Only the likeliest token is left, but vLLM would refuse it.
            body |= GREEDY
        return ModelRequest(route, given, self._defaults | body)

    def _require_held(self, route: str, body: Json) -> None:
        """Refuses what would keep the engine from holding the answer to its schema or tools."""
        has_schema = "response_format" in body
        if body.get("ignore_eos") and (has_schema or (self.engine == LLAMA and "tools" in body)):
            reason = "An answer that is held to a schema or to tools must end. Leave it out."
            raise RequestError(reason, "ignore_eos", code="unsupported_value")
        reads_reasoning = self.release.bundle.serve.reasoning_parser != "none"
        if has_schema and route == COMPLETIONS and self.engine == VLLM and reads_reasoning:
            reason = (
                "vLLM holds this model to a schema only after its reasoning, which a raw prompt "
                'may never end. Ask in a chat, or send {"type": "text"}.'
            )
            raise RequestError(reason, "response_format", code="unsupported_value")

    def _completion(self, body: Json) -> Json:
        prompt = body["prompt"]
        prompts = [prompt] if isinstance(prompt, str) or isinstance(prompt[0], int) else prompt
        if len(prompts) * body.get("n", 1) > MOST_ANSWERS:
            raise RequestError(f"A request gets at most {MOST_ANSWERS} answers.", "prompt")
        return body | {"prompt": prompts}

    def _chat(self, body: Json) -> Json:
        if not body.get("logprobs") and body.pop("top_logprobs", 0):
            raise RequestError("It needs logprobs to be true.", "top_logprobs")
        system, names = self.answering.system_prompt, self._template_names
        replaced = conversation.TOOL_FIELDS + conversation.TEMPLATE_FIELDS
        return {
            **{name: value for name, value in body.items() if name not in replaced},
            "messages": conversation.served_messages(body["messages"], system, self.engine),
            **conversation.tool_fields(body, self.release, self.engine, names),
            **conversation.template_fields(body, self.release, self.engine, names),
        }

    def _response_format(self, asked: Json | None, body: Json) -> Json | None:
        """A schema would forbid every tool call, so the release's gives way to a client's tools."""
        if asked is None:
            schema = self.answering.answer_schema
            return None if schema is None or "tools" in body else _held_to(schema)
        if asked["type"] == "text":
            return None
        if self.engine == LABELS:
            raise unsupported("response_format", LABELS, "Leave it out.")
        if "tools" in body:
            reason = "It would forbid every tool call. Send either it or tools."
            raise RequestError(reason, "response_format", code="unsupported_value")
        if asked["type"] == "json_object":
            return asked
        try:
            return _held_to(held_schema(asked["json_schema"]["schema"]))
        except SchemaError as error:
            raise RequestError(str(error), "response_format", code="invalid_value") from None


def _held_to(schema: Json) -> Json:
    named = {"name": "answer", "strict": True, "schema": schema}
    return {"type": "json_schema", "json_schema": named}


def _as_chat(body: Json) -> Json:
    """Engines' own Responses routes differ widely, and some cannot say that an answer was cut."""
    with conversation.reading("input"):
        chat: Json = body | {"messages": messages_of_input(body)}
    del chat["input"]
    chat.pop("instructions", None)
    if (effort := chat.pop("reasoning", {}).get("effort")) is not None:
        chat["reasoning_effort"] = effort
    if asked := chat.pop("text", {}).get("format"):
        has_schema = asked["type"] == "json_schema"
        chat["response_format"] = _held_to(asked["schema"]) if has_schema else asked
    if LOGPROBS in chat.pop("include", ()) or chat.get("top_logprobs"):
        chat["logprobs"] = True
    return chat
