"""A request to OpenAI's chat or completions route, as a question and the writer of its answer."""

import json
from collections.abc import Mapping
from functools import cached_property, lru_cache
from typing import Any, Literal

from pydantic import AliasChoices, Field, JsonValue, StrictInt, ValidationError
from transformers import ProcessorMixin

from xtrain_dagster.apps.serving.decoder.answer import Question
from xtrain_dagster.apps.serving.decoder.media import load_processor, media_inputs
from xtrain_dagster.apps.serving.decoder.sampling import Sampling
from xtrain_dagster.apps.serving.decoder.torch_writer import Logprobs, TorchWriter
from xtrain_dagster.base.errors import UsageError, cause_of
from xtrain_dagster.base.record import Record
from xtrain_dagster.inference.engine import Tokens
from xtrain_dagster.inference.openai_messages import (
    BadRequestError,
    media_in,
    require_unicode,
    scored_messages,
    scored_tools,
)
from xtrain_dagster.inference.schemas.held import ANY_OBJECT, Schema, SchemaError, held_schema
from xtrain_dagster.inference.token_bytes import TokenBytes
from xtrain_dagster.inference.torch_engine import TorchEngine
from xtrain_dagster.pipeline.released_model import ReleasedModel
from xtrain_dagster.stages.asking.reading import ReplyReader
from xtrain_dagster.stages.data.tokens.encoder import Encoder
from xtrain_dagster.stages.data.tokens.template import Tools
from xtrain_dagster.stages.data.values import BadRowError

MOST_TOP_LOGPROBS = 20
TEMPLATES_KEPT = 4


class _Format(Record):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: dict[str, Any] = {}


class _Body(Sampling):
    max_tokens: int | None = Field(
        None, ge=1, validation_alias=AliasChoices("max_completion_tokens", "max_tokens")
    )
    stop: list[str] | str = []
    response_format: _Format = _Format()


class _ChatBody(_Body):
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] = []
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MOST_TOP_LOGPROBS)
    chat_template_kwargs: dict[str, JsonValue] = {}


class _CompletionBody(_Body):
    prompt: str | list[StrictInt]
    logprobs: int | None = Field(None, ge=0, le=MOST_TOP_LOGPROBS)


class RequestReader:
    def __init__(self, released: ReleasedModel, engine: TorchEngine, context: int) -> None:
        self._released, self._engine, self._context = released, engine, context
        self._rows = engine.model.config.get_text_config().vocab_size
        self._reading = lru_cache(TEMPLATES_KEPT)(self._with_variables)

    def read(self, route: str, body: Mapping[str, Any]) -> tuple[Question, TorchWriter]:
        """Raises BadRequestError."""
        given = {name: value for name, value in body.items() if value is not None}
        try:
            if route == "/v1/completions":
                return self._completion(_CompletionBody.model_validate(given))
            return self._chat(_ChatBody.model_validate(given))
        except ValidationError as error:
            first = error.errors()[0]
            raise BadRequestError(f"{first['loc'][0]}: {first['msg']}.") from None
        except (BadRowError, UsageError) as error:
            raise BadRequestError(f"These turns cannot be asked: {cause_of(error)}.") from None

    def _chat(self, body: _ChatBody) -> tuple[Question, TorchWriter]:
        tools = scored_tools(body.tools)
        if tools and body.response_format.type != "text":
            raise BadRequestError("A JSON response_format would rule out every call of the tools.")
        encoder, reader = self._reading(json.dumps(body.chat_template_kwargs))
        media: dict[str, Any] = {}
        if kinds := media_in(body.messages):
            variables = encoder.template.variables
            inputs = media_inputs(self._processor, body.messages, kinds, tools, variables)
            media = dict(inputs.to(dtype=self._engine.model.dtype))
            prompt = (*media.pop("input_ids")[0].tolist(),)
        else:
            prompt = (*encoder.prompt(scored_messages(body.messages), tools),)
        logprobs = Logprobs(body.top_logprobs, self._bytes) if body.logprobs else None
        question = self._question(body, prompt, reader, tools)
        return question, TorchWriter(self._engine, body, logprobs, media)

    def _completion(self, body: _CompletionBody) -> tuple[Question, TorchWriter]:
        ids = body.prompt
        if isinstance(ids, str):
            require_unicode(ids, "prompt")
            ids = self._released.tokenizer.encode(ids)
        if not ids or not 0 <= min(ids) <= max(ids) < self._rows:
            raise BadRequestError(f"prompt needs text, or token ids from 0 to {self._rows - 1}.")
        logprobs = None if body.logprobs is None else Logprobs(body.logprobs, self._bytes)
        question = self._question(body, (*ids,), None, ())
        return question, TorchWriter(self._engine, body, logprobs, continues=True)

    def _question(
        self, body: _Body, prompt: Tokens, reader: ReplyReader | None, tools: Tools
    ) -> Question:
        if (room := self._context - len(prompt)) < 1:
            raise BadRequestError(
                f"The prompt has {len(prompt)} tokens, and the model reads {self._context} with "
                "its answer. Send a shorter one."
            )
        if max(body.logit_bias, default=0) >= self._rows:
            raise BadRequestError(f"logit_bias needs token ids from 0 to {self._rows - 1}.")
        most, schema = min(body.max_tokens or room, room), _schema(body.response_format)
        stop = [body.stop] if isinstance(body.stop, str) else body.stop
        return Question(prompt, most, reader, schema, tools, stop)

    def _with_variables(self, variables: str) -> tuple[Encoder, ReplyReader]:
        """`variables` are a request's own for the chat template, as JSON."""
        settings, encoder = self._released.settings, self._released.encoder
        wanted = settings.chat_template_kwargs | json.loads(variables)
        if wanted != settings.chat_template_kwargs:
            own = settings.model_copy(update={"chat_template_kwargs": wanted})
            encoder = Encoder(self._released.tokenizer, own)
        return encoder, ReplyReader(encoder.writer)

    @cached_property
    def _bytes(self) -> TokenBytes:
        return TokenBytes(self._released.tokenizer)

    @cached_property
    def _processor(self) -> ProcessorMixin:
        return load_processor(self._released.release.weights)


def _schema(wanted: _Format) -> Schema | None:
    if wanted.type != "json_schema":
        return ANY_OBJECT if wanted.type == "json_object" else None
    try:
        return held_schema(wanted.json_schema.get("schema"))
    except SchemaError as error:
        raise BadRequestError(f"response_format.json_schema.schema: {error}") from None
