"""A request with a bound on its tokens, so that it can be priced before it is answered."""

import json
from dataclasses import replace
from typing import NamedTuple

from xtrain_dagster.apps.serving.errors import RequestError
from xtrain_dagster.apps.serving.prompts import require_countable, room_after
from xtrain_dagster.apps.serving.request import LIMITS, ModelRequest
from xtrain_dagster.apps.serving.served_model import ServedModel


class PricedRequest(NamedTuple):
    request: ModelRequest
    most_tokens: int


def priced(request: ModelRequest, served: ServedModel, default_limit: int) -> PricedRequest:
    """The prompt is the one that the model gets, with the system prompt that was added."""
    if request.body.get("n", 1) != 1:
        raise RequestError("A paid request gets one answer, so it must be 1.", "n")
    if len(request.prompts) > 1:
        raise RequestError("A paid request has one prompt.", "prompt")
    if not request.prompts:
        request = _counted_as_text(request, served)
    if served.labels is None:
        if request.given.keys().isdisjoint(LIMITS):
            request = request.limited(default_limit)
        request = request.limited(room_after(request, served.context))
    return PricedRequest(request, len(request.prompts[0]) + request.body["max_tokens"])


def _counted_as_text(request: ModelRequest, served: ServedModel) -> ModelRequest:
    """For one with media, whose tokens only the engine knows."""
    assert served.model is not None, "a port that charges has the tokenizer"
    require_countable(request.body, request, served.context)
    text = json.dumps([request.body["messages"], request.body.get("tools")], ensure_ascii=False)
    return replace(request, prompts=((*served.model.tokenizer.encode(text),),))
