"""A request's prompts as the gate's tokens, and whether they fit."""

import json
from dataclasses import replace
from typing import TYPE_CHECKING

from xtrain_dagster.apps.serving.errors import RequestError
from xtrain_dagster.apps.serving.parameters import PROMPT_FIELDS
from xtrain_dagster.apps.serving.request import ModelRequest
from xtrain_dagster.inference.engine import Tokens
from xtrain_dagster.inference.openai_messages import media_in, scored_messages
from xtrain_dagster.inference.process import Json
from xtrain_dagster.stages.data.values import BadRowError

if TYPE_CHECKING:
    from xtrain_dagster.pipeline.released_model import ReleasedModel

MOST_CHARACTERS_IN_A_TOKEN = 64


def with_prompts(request: ModelRequest, model: "ReleasedModel") -> ModelRequest:
    """Only an engine can count the tokens of an image, so a request with one gets no prompts."""
    body, field = request.body, PROMPT_FIELDS[request.route]
    if any(int(token) >= len(model.tokenizer) for token in body.get("logit_bias", ())):
        raise RequestError("It names a token that the model lacks.", "logit_bias")
    if request.is_chat and media_in(body["messages"]):
        return request
    for each in [[body["messages"], body.get("tools")]] if request.is_chat else body["prompt"]:
        require_countable(each, request, model.release.bundle.serve.max_model_len)
    try:
        if request.is_chat:
            return replace(request, prompts=(_chat_prompt(body, model),))
        return replace(request, prompts=(*(_raw_prompt(each, model) for each in body["prompt"]),))
    except BadRowError as error:
        raise RequestError(f"The model cannot read it: {error}.", field) from None


def require_countable(prompt: object, request: ModelRequest, context: int) -> None:
    """Tokenizing megabytes would take seconds."""
    if len(json.dumps(prompt, ensure_ascii=False)) > MOST_CHARACTERS_IN_A_TOKEN * context:
        raise too_long(request, context, "The prompt has far more.")


def room_after(request: ModelRequest, context: int, needed: int = 1) -> int:
    """The most tokens that an answer can have. Refuses prompts that leave fewer than `needed`."""
    length = max(map(len, request.prompts))
    if length + needed > context:
        cause = f"The prompt has {length}, and an answer needs {needed}."
        raise too_long(request, context, cause)
    return context - length


def too_long(request: ModelRequest, context: int, cause: str) -> RequestError:
    """Clients such as LiteLLM know this error by its first words."""
    reason = f"This model's maximum context length is {context} tokens. {cause} Shorten it."
    return RequestError(reason, PROMPT_FIELDS[request.route], code="context_length_exceeded")


def _chat_prompt(body: Json, model: "ReleasedModel") -> Tokens:
    turns, tools = scored_messages(body["messages"]), body.get("tools", ())
    if variables := body.get("chat_template_kwargs"):
        text = model.encoder.template.render(turns, tools, generate=True, **variables)
        return (*model.tokenizer.encode(text, add_special_tokens=False),)
    return (*model.encoder.prompt(turns, tools),)


def _raw_prompt(prompt: str | list[int], model: "ReleasedModel") -> Tokens:
    if not isinstance(prompt, str):
        if max(prompt) >= len(model.tokenizer):
            raise BadRowError(f"it has no token {max(prompt)}")
        return (*prompt,)
    if not model.answering.labels:
        return (*model.tokenizer.encode(prompt),)
    if is_users_text(prompt, model):
        return model.prompt([{"role": "user", "content": prompt}])
    return (*model.tokenizer.encode(prompt, add_special_tokens=False),)


def is_users_text(prompt: str | list[int], model: "ReleasedModel") -> bool:
    """A label was only ever scored after the chat template, so other text is a user's turn."""
    if not model.answering.labels or not isinstance(prompt, str):
        return False
    return not ((ending := model.encoder.generation_prompt) and prompt.endswith(ending))
