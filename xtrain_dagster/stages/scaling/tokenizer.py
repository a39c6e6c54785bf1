"""Builds `tokenizer`: a folder that the ordinary `token_shards` stage takes for a model's."""

import json
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.hashing import hash_file
from xtrain_dagster.core.stage import Job, Reporter
from xtrain_dagster.models.tokenizer import load_tokenizer
from xtrain_dagster.stages.data.shards import read_split
from xtrain_dagster.stages.scaling.stages import (
    TOKENIZER_FOLDER,
    TokenizerInputs,
    TokenizerMetrics,
    TokenizerPins,
)
from xtrain_dagster.store.entry import Output

END = "<|endoftext|>"
USUAL_ENDS = (END, "<|end_of_text|>", "</s>", "<eos>", "[EOS]")
SAMPLE_CHARACTERS = 2**30
"""The rows are shuffled, so the first of them stand for all."""


def build(job: Job[TokenizerPins, TokenizerInputs], reporter: Reporter) -> Output:
    pins, notices = job.pins, []
    if pins.file:
        tokenizer = _from_file(pins.file)
    elif pins.given:
        tokenizer = load_tokenizer(pins.given, job.recipe.model)
    else:
        reporter.log(f"Training a tokenizer of {pins.vocab_size:,} tokens.")
        assert job.inputs.dataset_shards is not None, "no tokenizer is given"
        tokenizer = _trained(job.inputs.dataset_shards.path, pins.vocab_size)
    if getattr(tokenizer, "backend_tokenizer", None) is None:
        raise UsageError("tokenizer: it has no tokenizer.json. Give one that has.")
    size = max(tokenizer.get_vocab().values(), default=0) + 1
    if size > pins.vocab_size:
        raise UsageError(
            f"The tokenizer has {size:,} tokens, and vocab_size is {pins.vocab_size:,}. "
            f"Set vocab_size to {size} or more."
        )
    if size < pins.vocab_size:
        notices.append(
            f"The tokenizer has {size:,} tokens, so the other {pins.vocab_size - size:,} of "
            "vocab_size are never seen. They still count as parameters."
        )
    if tokenizer.eos_token is None:
        notices.append("The tokenizer has no end token, so nothing marks where a row ends.")
    folder = job.out / TOKENIZER_FOLDER
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text(
        json.dumps({"vocab_size": pins.vocab_size}), encoding="utf-8"
    )
    identity = hash_file(folder / "tokenizer.json")
    metrics = TokenizerMetrics(tokens=size).as_json()
    return Output(identity=identity, metrics=metrics, notices=tuple(notices))


def _trained(dataset: Path, size: int) -> PreTrainedTokenizerBase:
    backend, read = Tokenizer(models.BPE()), 0
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=[END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    sample = []
    for row in read_split(dataset, "train"):
        sample.append(row.text)
        if (read := read + len(row.text)) > SAMPLE_CHARACTERS:
            break
    backend.train_from_iterator(sample, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END)


def _from_file(path: Path) -> PreTrainedTokenizerBase:
    try:
        backend = Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises nothing narrower.
        raise UsageError(f"tokenizer: {path} is not a tokenizer.json ({error}).") from None
    end = next((token for token in USUAL_ENDS if backend.token_to_id(token) is not None), None)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=end)
