"""A request with a bound on its tokens, so that it can be priced before it is answered."""

from typing import NamedTuple

from xtrain_dagster.apps.serving.errors import RequestError
from xtrain_dagster.apps.serving.prompts import room_after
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
    if served.labels is None:
        if request.given.keys().isdisjoint(LIMITS):
            request = request.limited(default_limit)
        if not request.prompts:  # Only the engine can count an image, so the context is the bound.
            return PricedRequest(request, served.context)
        request = request.limited(room_after(request, served.context))
    return PricedRequest(request, len(request.prompts[0]) + request.body["max_tokens"])
