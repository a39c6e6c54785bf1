"""Builds `sequences`: the rows end to end, cut so that each token is predicted once.

A sequence holds 513 ids: 512 inputs, and the token after the last, with which the next begins.
The files are mapped into memory, so an experiment reads only as far as it trains.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.lib.stride_tricks import sliding_window_view

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.files import link_tree
from xtrain_dagster.core.stage import Job, Pins, Reporter
from xtrain_dagster.stages.data.arrow_files import map_table, write_batches
from xtrain_dagster.stages.data.shards import FORMAT, Split, read_groups, write_parquet
from xtrain_dagster.stages.scaling.config import N_VAL_TOKENS, SEQ_LEN
from xtrain_dagster.stages.scaling.stages import TOKENIZER_FOLDER, SequenceInputs, SequenceMetrics
from xtrain_dagster.store.entry import Output

WIDTH = SEQ_LEN + 1
SPLITS: tuple[Split, ...] = ("eval", "train")
SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "input_ids": pa.list_(pa.int32(), WIDTH),
        "loss_mask": pa.list_(pa.bool_(), WIDTH),
    },
    FORMAT,
)


def build(job: Job[Pins, SequenceInputs], reporter: Reporter) -> Output:
    shards = job.inputs.token_shards
    for split in SPLITS:
        groups = read_groups(shards.path, split, ["input_ids"])
        tokens = (group["input_ids"].combine_chunks().flatten().to_numpy() for group in groups)
        write_batches(job.out / f"{split}.arrow", SCHEMA, cut(tokens, split))
    held_out, train = (len(map_table(job.out / f"{s}.arrow")) * SEQ_LEN for s in SPLITS)
    if held_out < N_VAL_TOKENS:
        raise UsageError(
            f"The corpus is too small: validation takes {N_VAL_TOKENS:,} held-out tokens, and "
            f"there are {held_out:,}, beside {train:,} to train on. Add text, or hold out more "
            "with the study's data.eval_split or data.eval_path."
        )
    # `xtrain gc --purge-excluded` goes by these.
    ids = (group for split in SPLITS for group in read_groups(shards.path, split, ["id"]))
    write_parquet(job.out / "rows.parquet", pa.schema({"id": pa.string()}, FORMAT), ids)
    link_tree(shards.path / "tokenizer", job.out / TOKENIZER_FOLDER)
    return Output(identity=shards.identity, metrics=SequenceMetrics(train_tokens=train).as_json())


def first_sequences(folder: Path, split: Split, tokens: int) -> pa.Table:
    table = map_table(folder / f"{split}.arrow").slice(0, tokens // SEQ_LEN)
    if len(table) * SEQ_LEN != tokens:
        raise UsageError(f"The corpus has {len(table) * SEQ_LEN:,} tokens, and not {tokens:,}.")
    return table


def cut(parts: Iterable[np.ndarray], split: Split) -> Iterator[pa.RecordBatch]:
    rest, done = np.empty(0, np.int32), 0
    for part in parts:
        rest = np.concatenate([rest, part])
        if len(rest) < WIDTH:
            continue
        windows = sliding_window_view(rest, WIDTH)[::SEQ_LEN]
        names = [f"{split}-{done + number}" for number in range(len(windows))]
        flat = (windows.ravel(), np.ones(windows.size, bool))
        columns = [pa.FixedSizeListArray.from_arrays(pa.array(each), WIDTH) for each in flat]
        yield pa.record_batch([pa.array(names), *columns], SCHEMA)
        rest, done = rest[len(windows) * SEQ_LEN :], done + len(windows)
