"""Loading weights with transformers, as an engine in this process."""

from collections.abc import Callable

import torch
from transformers import PreTrainedTokenizerBase

from xtrain_dagster.base.device import Device
from xtrain_dagster.inference.engine import Engine, ParallelEngine
from xtrain_dagster.inference.placing import place_copies
from xtrain_dagster.inference.torch_engine import TorchEngine
from xtrain_dagster.models.generation import set_stops
from xtrain_dagster.models.load import load_model
from xtrain_dagster.models.stopping import stop_tokens
from xtrain_dagster.models.weights import Weights
from xtrain_dagster.stages.train.environment import keep_freed_memory


def load_engine(
    weights: Weights,
    tokenizer: PreTrainedTokenizerBase,
    dtype: str,
    device: Device,
    cards: int,
    say: Callable[[str], None],
) -> Engine:
    """With as many copies as the device holds, each on so many `cards`."""
    if device.kind == "cpu":
        keep_freed_memory()
    model = load_model(weights, getattr(torch, dtype))
    set_stops(model, stop_tokens(weights, tokenizer))
    places = cards_of_copies(device, cards)
    copies = [TorchEngine(each, tokenizer) for each in place_copies(model, places)]
    if failure := copies[0].failure:
        say(f"{weights.name} is scored in padded batches: on a prefix tree {failure}.")
    return ParallelEngine(copies) if len(copies) > 1 else copies[0]


def cards_of_copies(device: Device, each: int) -> list[list[str]]:
    if device.torch_name != "cuda":
        return [[device.torch_name]]
    firsts = range(0, device.count - each + 1, each)
    return [[f"cuda:{n}" for n in range(first, first + each)] for first in firsts]
