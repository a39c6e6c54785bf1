"""Starting the engine that runs some weights on a device: for the gate, `chat` and `predict`."""

import gc
import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import PreTrainedTokenizerBase

from xtrain_dagster.base.device import Device
from xtrain_dagster.base.errors import GateRefusedError
from xtrain_dagster.inference import llama_engine
from xtrain_dagster.inference.engine import Engine, NotANumberError
from xtrain_dagster.inference.llama_command import room_for
from xtrain_dagster.inference.vllm_engine import RESERVED_TOKENS, VllmSettings, running_vllm
from xtrain_dagster.models.config import read_config
from xtrain_dagster.models.hub import local_folder
from xtrain_dagster.models.stopping import stop_tokens
from xtrain_dagster.models.weights import Weights
from xtrain_dagster.recipe.release import Serve
from xtrain_dagster.stages.asking.memory import Copy, fit_copy

CONTEXT_SETTINGS = ("max_position_embeddings", "n_positions", "n_ctx")
LM_EVAL_DEFAULT_CONTEXT = 2048


@dataclass(frozen=True)
class Loading:
    """Where and how a model is to run."""

    device: Device
    dtype: str
    vllm: Path | None
    """The program, where it runs the model."""
    serve: Serve
    scratch: Path
    """A folder with room for a converted copy of the weights."""
    log: Path
    """For a server's output."""
    say: Callable[[str], None]


def context_of(weights: Weights, loading: Loading) -> int:
    """The most tokens of a prompt and its answer. Refuses a model that the device cannot hold."""
    config = read_config(weights)
    context: int = next(filter(None, map(config.get, CONTEXT_SETTINGS)), LM_EVAL_DEFAULT_CONTEXT)
    if weights.gguf:
        room = room_for(weights.gguf.parent, loading.device, weights.name)
        return min(context, room.tokens) - llama_engine.RESERVED_TOKENS
    copy = _copy(weights, loading)
    if loading.vllm:  # It does not start unless one whole context fits.
        return min(context, copy.cache_tokens or context) - RESERVED_TOKENS
    return context


def open_engine(
    weights: Weights, tokenizer: PreTrainedTokenizerBase, loading: Loading
) -> AbstractContextManager[Engine]:
    if weights.gguf:
        free_memory()  # This worker may have merged or scored on the card.
        return llama_engine.running_llama(weights, tokenizer, loading.device, loading.log)
    if loading.vllm:
        return _vllm(loading.vllm, weights, tokenizer, loading)
    # It takes seconds to import, which a model that a server runs is spared.
    from xtrain_dagster.stages.asking.in_process import load_engine

    dtype, cards = loading.dtype, _copy(weights, loading).cards
    return nullcontext(load_engine(weights, tokenizer, dtype, loading.device, cards, loading.say))


def free_memory() -> None:
    """Call it once nothing holds an engine any more."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def _copy(weights: Weights, loading: Loading) -> Copy:
    return fit_copy(read_config(weights), loading.dtype, loading.device, weights.name)


@contextmanager
def _vllm(
    program: Path, weights: Weights, tokenizer: PreTrainedTokenizerBase, loading: Loading
) -> Iterator[Engine]:
    from xtrain_dagster.models.load import needs_converting
    from xtrain_dagster.models.standalone import save_standalone

    cards, heads = loading.device.count, read_config(weights).get("num_attention_heads")
    as_served = math.gcd(cards, heads or 1, loading.serve.tensor_parallel)
    with tempfile.TemporaryDirectory(dir=loading.scratch) as scratch:
        if needs_converting(weights, loading.dtype):
            folder = Path(scratch)
            try:
                save_standalone(weights, getattr(torch, loading.dtype), tokenizer, folder)
            except GateRefusedError:  # For a NaN, which the report is to show as for any model.
                raise NotANumberError from None
        else:
            folder = local_folder(weights)
        settings = VllmSettings(
            folder=folder,
            dtype=loading.dtype,
            cards=cards,
            cards_per_copy=max(as_served, _copy(weights, loading).cards),
            context=context_of(weights, loading) + RESERVED_TOKENS,
            trust_remote_code=weights.trust_remote_code,
        )
        free_memory()  # This worker may have quantized on the card, and vLLM wants all of it.
        stops = stop_tokens(weights, tokenizer)
        with running_vllm(program, settings, stops, loading.log) as engine:
            yield engine
