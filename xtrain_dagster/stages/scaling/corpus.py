"""A study's text through the ordinary data stages, to sequences of tokens."""

from dataclasses import replace
from pathlib import Path

import pyarrow.compute as pc

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.core.builder import Builder
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.core.model_names import MODEL_SUFFIXES
from xtrain_dagster.core.stage import Execute, Pins, Stage
from xtrain_dagster.models.weights import Weights
from xtrain_dagster.stages.data.parts import open_parts
from xtrain_dagster.stages.data.stages import DATASET_SHARDS, SOURCE_ROWS, TOKEN_SHARDS
from xtrain_dagster.stages.scaling.catalog import StudyFile
from xtrain_dagster.stages.scaling.config import N_VAL_TOKENS
from xtrain_dagster.stages.scaling.ledger import Ledger
from xtrain_dagster.stages.scaling.stages import (
    SEQUENCES,
    STUDY,
    TOKENIZER,
    TOKENIZER_FOLDER,
    SequenceMetrics,
    TokenizerPins,
    builder_for,
    recipe_for,
)
from xtrain_dagster.stages.scaling.status import Corpus
from xtrain_dagster.store.entry import Entry

SMALLEST_VOCABULARY = 257
"""Every byte, and the token that ends a row."""
BYTES_HELD_OUT = 5.5 * N_VAL_TOKENS
"""More than the validation tokens take in English, even with a large vocabulary."""
SPLIT_BOUNDS = (0.05, 0.5)


def prepare_corpus(
    invocation: Invocation, file: StudyFile, vocab_size: int, execute: Execute
) -> tuple[Corpus, list[str]]:
    """The corpus, and the notices of its stages. Only what is not in the store is built."""
    pins = _pin_tokenizer(invocation, file.study.tokenizer, vocab_size)
    notices: list[str] = []

    def obtain(builder: Builder, stage: Stage[Pins]) -> Entry:
        entry, _ = builder.obtain(stage, execute)
        notices.extend(entry.manifest.output.notices)
        return entry

    def ordinary(stage: Stage[Pins], split: float | None, tokenizer: Path | None = None) -> Entry:
        recipe = recipe_for(file, tokenizer=tokenizer, eval_split=split)
        return obtain(Builder(STUDY, replace(invocation, file=recipe), [stage.name]), stage)

    def own(stage: Stage[Pins], pins: Pins, *inputs: Entry) -> Entry:
        return obtain(builder_for(invocation, stage, pins, *inputs), stage)

    source = ordinary(SOURCE_ROWS, None)
    split = None if file.study.data.eval_path else _share_to_hold_out(source.path)
    dataset = ordinary(DATASET_SHARDS, split)
    text = hash_value([dataset.identity, pins.given and pins.given.identity])
    Ledger(invocation.home, file.name).check_text(text)
    tokenizer = own(TOKENIZER, pins) if pins.given else own(TOKENIZER, pins, dataset)
    tokens = ordinary(TOKEN_SHARDS, split, tokenizer.path / TOKENIZER_FOLDER)
    sequences = own(SEQUENCES, Pins(), tokens)
    corpus = Corpus(
        text=text,
        tokenizer_key=tokenizer.manifest.key,
        sequences_key=sequences.manifest.key,
        train_tokens=SequenceMetrics.of(sequences).train_tokens,
    )
    return corpus, notices


def _share_to_hold_out(source_rows: Path) -> float:
    """By bytes, so that every vocabulary gets the same split."""
    rows = open_parts(source_rows)[1]["row"]
    wrapping = len('{"kind":"text","text":""}') * (len(rows) - rows.null_count)
    size = (pc.sum(pc.binary_length(rows)).as_py() or 0) - wrapping
    return min(max(round(BYTES_HELD_OUT / max(size, 1), 2), SPLIT_BOUNDS[0]), SPLIT_BOUNDS[1])


def _pin_tokenizer(invocation: Invocation, name: str | None, vocab_size: int) -> TokenizerPins:
    if name is None:
        if vocab_size < SMALLEST_VOCABULARY:
            raise UsageError(
                f"vocab_size is {vocab_size}, and a trained tokenizer needs {SMALLEST_VOCABULARY}: "
                "every byte, and the token that ends a row. Raise it, or give a tokenizer."
            )
        return TokenizerPins(vocab_size=vocab_size)
    path = invocation.file.resolve(name)
    if not path.exists():
        return TokenizerPins(vocab_size=vocab_size, given=invocation.model(name, "tokenizer"))
    files = [path]
    if path.is_dir():
        small = MODEL_SUFFIXES - {".safetensors", ".bin"}
        files = sorted(each for each in path.iterdir() if each.suffix in small and each.is_file())
    given = Weights(name=name, identity=hash_value(invocation.store.digests(files)), folder=path)
    return TokenizerPins(vocab_size=vocab_size, given=given, file=None if path.is_dir() else path)
