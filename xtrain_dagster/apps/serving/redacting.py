"""A request without its personal data, as the release's rows were."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from xtrain_dagster.apps.serving.conversation import without_media
from xtrain_dagster.apps.serving.errors import RequestError
from xtrain_dagster.apps.serving.prompts import require_countable, too_long
from xtrain_dagster.apps.serving.request import ModelRequest
from xtrain_dagster.inference.process import Json
from xtrain_dagster.personal_data.redactor import Counts, Redactor

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

MOST_CONTEXTS = 4
"""Placeholders may make a prompt fit. A longer one would only keep the names model busy."""

Tokenizer = Callable[[], "PreTrainedTokenizerBase"]


def redacted(
    request: ModelRequest, redactor: Redactor, tokenizer: Tokenizer, context: int
) -> ModelRequest:
    """Raises RequestError. Most requests need no tokenizer, and loading one takes seconds."""
    body = {**request.body}
    if not request.is_chat:
        for prompt in body["prompt"]:
            _require_redactable(prompt, request, tokenizer, context)
        body["prompt"] = [_raw_prompt(each, redactor, tokenizer) for each in body["prompt"]]
        return replace(request, body=body)
    variables = body.get("chat_template_kwargs")
    texts = [[*map(without_media, body["messages"])], body.get("tools"), variables]
    _require_redactable(json.dumps(texts, ensure_ascii=False), request, tokenizer, context)
    return replace(request, body=redactor.whole(_chat, body))


def _chat(redactor: Redactor, body: Json, _: Counts) -> Json:
    clean: Json = {
        name: redactor.turns(body[name]) for name in ("messages", "tools") if name in body
    }
    if variables := body.get("chat_template_kwargs"):
        clean["chat_template_kwargs"] = redactor.value(variables)
    return body | clean


def redacted_error(error: RequestError, redactor: Redactor) -> RequestError:
    """A refusal may quote the request."""
    reason, param = redactor.texts([error.reason, error.param or ""])
    return RequestError(reason, param or None, error.status, error.code)


def _require_redactable(
    prompt: str | list[int], request: ModelRequest, tokenizer: Tokenizer, context: int
) -> None:
    require_countable(prompt, request, context)
    if len(prompt) > (most := MOST_CONTEXTS * context):
        tokens = tokenizer().encode(prompt, verbose=False) if isinstance(prompt, str) else prompt
        if len(tokens) > most:
            raise too_long(request, context, "The prompt has far more.")


def _raw_prompt(
    prompt: str | list[int], redactor: Redactor, tokenizer: Tokenizer
) -> str | list[int]:
    """Tokens stay as they are unless their text changes."""
    if isinstance(prompt, str):
        return redactor.text(prompt)
    if max(prompt) >= len(tokenizer()):
        raise RequestError(f"The model has only {len(tokenizer())} tokens.", "prompt")
    text = text_of(prompt, tokenizer)
    if (clean := redactor.text(text)) == text:
        return prompt
    return tokenizer().encode(clean, add_special_tokens=False)


def text_of(prompt: str | list[int], tokenizer: Tokenizer) -> str:
    if isinstance(prompt, str):
        return prompt
    return str(tokenizer().decode(prompt, clean_up_tokenization_spaces=False))
