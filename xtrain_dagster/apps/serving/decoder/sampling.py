"""Writing one answer, token by token, with the sampling that a request asks for."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Annotated, Any

import torch
import transformers
from pydantic import Field
from torch import Tensor

from xtrain_dagster.base.record import Record
from xtrain_dagster.inference.engine import NotANumberError

COLDEST = 1e-5
"""A lower temperature is greedy, for dividing by it would overflow."""
SEEDS = 1 << 64

Mask = Callable[[Tensor, Tensor], Tensor]
Take = Callable[[int, Tensor], bool]
"""Is given a token and the logits that it was chosen by, and says whether to go on."""


class Sampling(Record):
    """By OpenAI's names and vLLM's. The defaults are the gate's greedy decoding."""

    temperature: float = Field(default=0, ge=0, allow_inf_nan=False)
    top_p: float = Field(default=1, ge=0, le=1)
    top_k: int = Field(default=0, ge=-1)
    min_p: float = Field(default=0, ge=0, le=1)
    seed: int | None = None
    frequency_penalty: float = Field(default=0, ge=-2, le=2)
    presence_penalty: float = Field(default=0, ge=-2, le=2)
    repetition_penalty: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    """The default is the model's own."""
    logit_bias: dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]] = {}


class _EndedError(Exception):
    """Leaves `generate`."""


def write_tokens(
    model: transformers.PreTrainedModel,
    inputs: Mapping[str, Any],
    sampling: Sampling,
    most: int,
    mask: Mask | None,
    take: Take,
) -> None:
    """`generate` knows each model's cache and inputs. It is left only the token chosen here."""
    start, draw = inputs["input_ids"].shape[1], _drawing(sampling)

    def step(ids: Tensor, logits: Tensor) -> Tensor:
        if logits.isnan().any():
            raise NotANumberError
        logits = _adjusted(logits, ids[0, start:], sampling)
        if mask:
            logits = mask(ids, logits)
        token = draw(ids, logits)
        if not take(token, logits[0]):
            raise _EndedError
        only = torch.full_like(logits, -torch.inf)
        only[0, token] = 0
        return only

    penalty = sampling.repetition_penalty
    with suppress(_EndedError):
        model.generate(
            **inputs,
            **({} if penalty is None else {"repetition_penalty": penalty}),
            max_new_tokens=most,
            logits_processor=[step],
            do_sample=False,
            num_beams=1,
            use_cache=True,
        )


def _adjusted(logits: Tensor, written: Tensor, sampling: Sampling) -> Tensor:
    if bias := sampling.logit_bias:
        logits[0, [*bias]] += logits.new_tensor([*bias.values()])
    if sampling.frequency_penalty or sampling.presence_penalty:
        counts = written.bincount(minlength=logits.shape[1])
        logits -= sampling.frequency_penalty * counts + sampling.presence_penalty * (counts > 0)
    return logits


def _drawing(sampling: Sampling) -> Callable[[Tensor, Tensor], int]:
    if sampling.temperature < COLDEST:
        return lambda _, logits: int(logits.argmax())
    filters = transformers.LogitsProcessorList()
    if sampling.top_k > 0:
        filters.append(transformers.TopKLogitsWarper(sampling.top_k))
    if sampling.top_p < 1:
        filters.append(transformers.TopPLogitsWarper(sampling.top_p))
    if sampling.min_p:
        filters.append(transformers.MinPLogitsWarper(sampling.min_p))
    random = torch.Generator()
    random.manual_seed(random.seed() if sampling.seed is None else sampling.seed % SEEDS)

    def draw(ids: Tensor, logits: Tensor) -> int:
        chances = filters(ids, logits / sampling.temperature).softmax(-1).cpu()
        return int(chances.multinomial(1, generator=random))

    return draw
