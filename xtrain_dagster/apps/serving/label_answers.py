"""Answering a request with one of the release's labels, and how sure the model is of it."""

import math
import random
from collections.abc import Iterator, Mapping

from xtrain_dagster.apps.serving.errors import RequestError
from xtrain_dagster.apps.serving.request import ModelRequest
from xtrain_dagster.inference.engine import Chooser
from xtrain_dagster.inference.labels import ChosenLabel, Pick, likeliest
from xtrain_dagster.inference.openai_replies import ChatWriter, CompletionWriter, usage_of
from xtrain_dagster.inference.pieces import Ending, Logprob, Piece
from xtrain_dagster.inference.process import Json
from xtrain_dagster.inference.token_bytes import TokenBytes
from xtrain_dagster.pipeline.released_model import Labelled, ReleasedModel


class LabelAnswers:
    def __init__(self, model: ReleasedModel) -> None:
        self._model, self._bytes = model, TokenBytes(model.tokenizer)
        self.longest = model.label_tree.depth
        """In tokens, with the stop token."""
        self._stops = {tokens[-1] for _, tokens in model.label_tree.paths()}

    def check(self, request: ModelRequest) -> None:
        """Refuses what could cut any label, so that a client finds out with its first request."""
        needed, stop = self.longest - 1, request.body.get("stop", [])
        if request.body.get("max_tokens", needed) < needed:
            reason = f"It could cut a label: the longest has {needed} tokens. Leave it out."
            raise RequestError(reason, "max_tokens", code="unsupported_value")
        for text in [stop] if isinstance(stop, str) else stop:
            if cut := next(
                (label for label in self._model.answering.labels if text in label), None
            ):
                reason = f"It would cut the label {cut!r}. Leave it out."
                raise RequestError(reason, "stop", code="unsupported_value")

    def parts(self, request: ModelRequest, chooser: Chooser) -> list[Json]:
        """It waits for the model, so call it from a thread."""
        prompts = [each for each in request.prompts for _ in range(request.body.get("n", 1))]
        answers = self._model.label(chooser, prompts, sampler(request.body))
        choices: list[Json] = []
        written = 0
        for index, answer in enumerate(answers):
            count = min(len(answer.chosen.tokens), request.body["max_tokens"])
            about = {"index": index, "confidence": answer.confidence}
            choices += [each | about for each in self._choices(request, index, answer, count)]
            written += count
        usage = usage_of(sum(map(len, request.prompts)), written)
        if not request.is_streamed:
            return [{"choices": choices, "usage": usage}]
        return [*({"choices": [each]} for each in choices), {"choices": [], "usage": usage}]

    def _choices(
        self, request: ModelRequest, index: int, answer: Labelled, count: int
    ) -> list[Json]:
        body, asked = request.body, index // request.body.get("n", 1)
        if not request.is_chat:
            body = body | {"prompt": body["prompt"][asked]}
        writer = (ChatWriter if request.is_chat else CompletionWriter)("", body)
        top, ending = request.top_logprobs, Ending(False, len(request.prompts[asked]), count)
        logprobs = () if top is None else (*self._logprobs(answer.chosen, top),)
        added = writer.add(Piece("content", answer.chosen.label, logprobs))
        if not request.is_streamed:
            return [*writer.whole(ending)["choices"]]
        chunks = [*writer.opening(), *added, *writer.closing(ending)]
        return [each for chunk in chunks for each in chunk["choices"]]

    def _logprobs(self, chosen: ChosenLabel, top: int) -> Iterator[Logprob]:
        """The stop token is listed, with no text, where a longer label could have gone on."""
        for token, options in chosen.tokens:
            if token not in self._stops or len(options) > 1:
                best = sorted(options, key=options.__getitem__, reverse=True)[:top]
                others = ((self._text(each), options[each]) for each in best)
                yield Logprob(self._text(token), options[token], (*others,))

    def _text(self, token: int) -> bytes:
        return b"" if token in self._stops else self._bytes(token)


def sampler(body: Json) -> Pick:
    """Among the tokens that continue a label, with the cuts in the order that engines make them."""
    if not (temperature := body["temperature"]):
        return likeliest
    chance = random.Random(body.get("seed"))

    def pick(options: Mapping[int, float]) -> int:
        tokens = sorted(options, key=options.__getitem__, reverse=True)
        if body["top_k"] > 0:
            tokens = tokens[: body["top_k"]]
        weights = [math.exp((options[each] - options[tokens[0]]) / temperature) for each in tokens]
        wanted, kept = body["top_p"] * sum(weights), list[float]()
        for weight in weights:
            if wanted <= 0 or weight < body["min_p"]:
                break
            kept.append(weight)
            wanted -= weight
        return chance.choices(tokens[: len(kept)], kept)[0]

    return pick
