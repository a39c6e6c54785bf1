"""Each route's parameters, and the engines on which each one takes effect."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, NonNegativeInt, TypeAdapter, ValidationError
from pydantic_core import to_json

from xtrain_dagster.apps.serving.errors import RequestError
from xtrain_dagster.inference.process import Json

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
LLAMA, VLLM, SGLANG, FALLBACK = "llama.cpp", "vllm", "sglang", "transformers"
LABELS = "labels"
"""In place of the engine, for a release whose labels the front decodes."""
ENGINES = (LLAMA, VLLM, SGLANG, FALLBACK)
MOST_ANSWERS = 128
LOGPROBS = "message.output_text.logprobs"


@dataclass(frozen=True)
class Parameter:
    kind: Any
    engines: tuple[str, ...] = (*ENGINES, LABELS)
    idle: tuple[Any, ...] = ()
    """The values that change nothing, which any engine may be asked with."""

    @cached_property
    def adapter(self) -> TypeAdapter[Any]:
        return TypeAdapter(self.kind)


class _Fields(BaseModel, extra="forbid"):
    pass


class _StreamOptions(_Fields):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None


class _NamedSchema(_Fields):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    held: Json = Field(alias="schema")


class _PlainFormat(_Fields):
    type: Literal["text", "json_object"]


class _ChatSchemaFormat(_Fields):
    type: Literal["json_schema"]
    json_schema: _NamedSchema


class _ResponseSchemaFormat(_NamedSchema):
    type: Literal["json_schema"]


class _ResponseText(_Fields):
    format: _PlainFormat | _ResponseSchemaFormat | None = Field(None, discriminator="type")
    verbosity: Literal["medium"] | None = None


class _ResponseReasoning(_Fields):
    effort: str | None = None
    summary: None = None


_Limit = Annotated[int, Field(ge=1, lt=2**31)]
_Top = Annotated[int, Field(ge=0, le=20)]
_Share = Annotated[float, Field(ge=0, le=1)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Text = Annotated[str, Field(min_length=1)]
_Prompt = _Text | Annotated[list[NonNegativeInt], Field(min_length=1)]
_TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
_Biases = dict[_TokenId, Annotated[float, Field(ge=-100, le=100)]]

BOOKKEEPING = {
    "model": Parameter(str),
    "user": Parameter(str),
    "safety_identifier": Parameter(str),
    "metadata": Parameter(Json),
    "prompt_cache_key": Parameter(str),
    "prompt_cache_retention": Parameter(str),
    "stream_options": Parameter(_StreamOptions),
}
"""No value of these changes an answer, and no engine is sent them."""
_EVERYWHERE = BOOKKEEPING | {
    "stream": Parameter(bool),
    "temperature": Parameter(Annotated[float, Field(ge=0, le=2)]),
    "top_p": Parameter(_Share),
    "top_k": Parameter(Annotated[int, Field(ge=-1, lt=2**31)]),
    "min_p": Parameter(_Share),
    "seed": Parameter(Annotated[int, Field(ge=-(2**63), lt=2**63)]),
    "stop": Parameter(_Text | list[_Text]),
    "frequency_penalty": Parameter(_Penalty, ENGINES, idle=(0,)),
    "presence_penalty": Parameter(_Penalty, ENGINES, idle=(0,)),
    "repetition_penalty": Parameter(Annotated[float, Field(gt=0, le=2)], ENGINES, idle=(1,)),
    "logit_bias": Parameter(_Biases, ENGINES, idle=({},)),
    "ignore_eos": Parameter(bool, (LLAMA, VLLM, SGLANG), idle=(False,)),
    "min_tokens": Parameter(NonNegativeInt, (VLLM, SGLANG), idle=(0,)),
    "stop_token_ids": Parameter(list[int], (VLLM, SGLANG), idle=([],)),
    "skip_special_tokens": Parameter(bool, (VLLM, SGLANG), idle=(True,)),
    "store": Parameter(bool, (), idle=(False,)),
    "service_tier": Parameter(str, (), idle=("auto", "default")),
}
_OF_COMPLETIONS = {
    "n": Parameter(Annotated[int, Field(ge=1, le=MOST_ANSWERS)]),
    "max_tokens": Parameter(_Limit),
    "response_format": Parameter(
        Annotated[_PlainFormat | _ChatSchemaFormat, Field(discriminator="type")],
        ENGINES,
        idle=({"type": "text"},),
    ),
}
_OF_CONVERSATIONS = {
    "top_logprobs": Parameter(_Top),
    "tools": Parameter(list[Json]),
    "tool_choice": Parameter(Literal["auto", "none", "required"] | Json),
    "parallel_tool_calls": Parameter(bool),
    "chat_template_kwargs": Parameter(Json),
}
PARAMETERS = {
    CHAT: {
        **_EVERYWHERE,
        **_OF_COMPLETIONS,
        **_OF_CONVERSATIONS,
        "messages": Parameter(list[Json]),
        "max_completion_tokens": Parameter(_Limit),
        "logprobs": Parameter(bool),
        "reasoning_effort": Parameter(str),
        "modalities": Parameter(list[str], (), idle=(["text"],)),
        "verbosity": Parameter(str, (), idle=("medium",)),
        "functions": Parameter(list[Json], (), idle=([],)),
        "function_call": Parameter(str | Json, (), idle=("none", "auto")),
    },
    COMPLETIONS: {
        **_EVERYWHERE,
        **_OF_COMPLETIONS,
        "prompt": Parameter(_Prompt | Annotated[list[_Prompt], Field(min_length=1)]),
        "logprobs": Parameter(_Top),
        "echo": Parameter(bool, (VLLM, SGLANG), idle=(False,)),
        "suffix": Parameter(str, (), idle=("",)),
        "best_of": Parameter(int, (), idle=(1,)),
    },
    RESPONSES: {
        **_EVERYWHERE,
        **_OF_CONVERSATIONS,
        "input": Parameter(str | list[Json]),
        "instructions": Parameter(str),
        "max_output_tokens": Parameter(_Limit),
        "text": Parameter(_ResponseText),
        "reasoning": Parameter(_ResponseReasoning),
        "include": Parameter(list[Literal["message.output_text.logprobs"]]),
        "truncation": Parameter(str, (), idle=("disabled",)),
        "background": Parameter(bool, (), idle=(False,)),
    },
}
PROMPT_FIELDS = {CHAT: "messages", COMPLETIONS: "prompt", RESPONSES: "input"}


def effective(route: str, given: Json, engine: str) -> Json:
    """The parameters that take effect. Refuses any other whose value could change the answer."""
    body = {}
    for name, value in given.items():
        if (parameter := PARAMETERS[route].get(name)) is None:
            raise RequestError(
                f"{route} does not take it here. Leave it out.", name[:80], code="unknown_parameter"
            )
        _check_type(name, value, parameter)
        if engine in parameter.engines:
            body[name] = value
        elif value not in parameter.idle:
            raise unsupported(name, engine, f"Leave it out, or send {_json(parameter.idle[0])}.")
    if (field := PROMPT_FIELDS[route]) not in body:
        raise RequestError("It is required.", field, code="missing_required_parameter")
    return {name: value for name, value in body.items() if name not in BOOKKEEPING}


def unsupported(name: str, engine: str, advice: str) -> RequestError:
    where = "where every answer is a label" if engine == LABELS else f"on this server ({engine})"
    return RequestError(
        f"This value has no effect {where}. {advice}", name, code="unsupported_value"
    )


def _check_type(name: str, value: Any, parameter: Parameter) -> None:
    try:
        # As JSON, since strict validation of Python values takes no dict for a model.
        parameter.adapter.validate_json(to_json(value), strict=True)
    except ValidationError as error:
        problems = error.errors()
        reason = ", or ".join(dict.fromkeys(each["msg"] for each in problems[:2]))
        if problems[0]["type"] in ("missing", "extra_forbidden"):
            reason = f"{problems[0]['msg']}: {problems[0]['loc'][-1]!s:.80}"
        raise RequestError(f"{reason:.300}.", name, code="invalid_value") from None


def _json(value: Any) -> str:
    return to_json(value).decode()
