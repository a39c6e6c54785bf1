"""From weights on disk to a model that is ready to be scored on the run's device."""

import gc
import math
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from transformers import PreTrainedTokenizerBase

from xtrain_dagster.core.stage import Reporter
from xtrain_dagster.inference.engine import Engine, ParallelEngine
from xtrain_dagster.inference.torch_engine import TorchEngine
from xtrain_dagster.inference.vllm_engine import RESERVED_TOKENS, VllmSettings, running_vllm
from xtrain_dagster.models.config import read_config
from xtrain_dagster.models.hub import local_folder
from xtrain_dagster.models.load import load_model, stop_tokens
from xtrain_dagster.models.tokenizer import load_tokenizer
from xtrain_dagster.models.weights import Weights
from xtrain_dagster.recipe.schema import Model
from xtrain_dagster.stages.evaluate.stages import ScoreJob
from xtrain_dagster.stages.evaluate.subject import Subject

CONTEXT_SETTINGS = ("max_position_embeddings", "n_positions", "n_ctx")
LM_EVAL_DEFAULT_CONTEXT = 2048


@contextmanager
def open_subject(
    job: ScoreJob, weights: Weights, model: Model, reporter: Reporter
) -> Iterator[Subject]:
    tokenizer, config = load_tokenizer(weights, model), read_config(weights)
    context = next(filter(None, map(config.get, CONTEXT_SETTINGS)), LM_EVAL_DEFAULT_CONTEXT)
    with ExitStack() as stack:
        if job.pins.vllm:
            engine = stack.enter_context(_vllm(job, job.pins.vllm, weights, tokenizer, context))
            context -= RESERVED_TOKENS
        else:
            engine = _transformers(job, weights, tokenizer)
        chat = job.pins.chat
        subject = Subject(engine, tokenizer, model, context=context, chat=chat, reporter=reporter)
        try:
            yield subject
        finally:  # The next model needs the memory, whoever still holds the subject.
            del subject.engine, engine
            gc.collect()
            if torch.cuda.is_initialized():
                torch.cuda.empty_cache()


def _transformers(job: ScoreJob, weights: Weights, tokenizer: PreTrainedTokenizerBase) -> Engine:
    name = job.invocation.device.torch_name
    places = [f"cuda:{n}" for n in range(torch.cuda.device_count())] if name == "cuda" else [name]
    copies = []
    for place in places:
        model = load_model(weights, getattr(torch, job.pins.dtype)).to(place)
        model.generation_config.eos_token_id = stop_tokens(weights, tokenizer)
        copies.append(TorchEngine(model, tokenizer))
    return ParallelEngine(copies) if len(copies) > 1 else copies[0]


@contextmanager
def _vllm(
    job: ScoreJob,
    program: Path,
    weights: Weights,
    tokenizer: PreTrainedTokenizerBase,
    context: int,
) -> Iterator[Engine]:
    cards = max(1, torch.cuda.device_count())
    heads = read_config(weights).get("num_attention_heads")
    with tempfile.TemporaryDirectory(dir=job.out.parent) as scratch:
        if weights.base:
            model = load_model(weights, getattr(torch, job.pins.dtype))
            model.save_pretrained(scratch)
            tokenizer.save_pretrained(scratch)
            del model
        settings = VllmSettings(
            folder=Path(scratch) if weights.base else local_folder(weights),
            dtype=job.pins.dtype,
            cards=cards,
            cards_per_copy=math.gcd(cards, heads or 1, job.recipe.serve.tensor_parallel),
            context=context,
            trust_remote_code=weights.trust_remote_code,
        )
        log = job.invocation.home.logs / f"score-{job.invocation.file.name}.log"
        with running_vllm(program, settings, stop_tokens(weights, tokenizer), log) as engine:
            yield engine
