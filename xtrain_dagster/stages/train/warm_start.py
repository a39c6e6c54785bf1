"""Continuing from a release: its weights, the rows it has not seen, and some that it has."""

import math
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from peft import PeftModel, set_peft_model_state_dict
from pydantic import JsonValue
from safetensors.torch import load_file

from xtrain_dagster.base.errors import StageError, UsageError
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.releases.release import Parent
from xtrain_dagster.stages.train.batches import read_shards
from xtrain_dagster.stages.train.pins import CheckpointJob


def at_lower_rate(invocation: Invocation, parent: Parent) -> Invocation:
    """The recipe as the trainer is to see it."""
    train, scale = invocation.recipe.train, parent.settings.lr_scale
    rates = {"lr": train.optimizer.lr * scale, "lr_min": train.optimizer.lr_min * scale}
    train = train.model_copy(update={"optimizer": train.optimizer.model_copy(update=rates)})
    recipe = invocation.recipe.model_copy(update={"train": train})
    return replace(invocation, file=invocation.file.model_copy(update={"recipe": recipe}))


def training_rows(job: CheckpointJob) -> pa.Table:
    if (table := read_shards(job.inputs.token_shards.path, "train")) is None:
        raise UsageError("No rows are left to train on. See why with: xtrain data show")
    return new_and_replayed(table, job.parent, job.recipe.meta.seed) if job.parent else table


def new_and_replayed(table: pa.Table, parent: Parent, seed: int) -> pa.Table:
    chosen = _is_new(table, parent)
    old = np.flatnonzero(~chosen)
    count = math.ceil(parent.settings.replay * len(old))
    if not chosen.any():  # As when rows have only aged out. There must still be a step to take.
        count = max(count, 1)
    chosen[np.random.default_rng([seed, parent.release]).choice(old, count, replace=False)] = True
    return table.filter(chosen)


def row_counts(trained: pa.Table, parent: Parent) -> dict[str, JsonValue]:
    new = int(_is_new(trained, parent).sum())
    return {"parent_release": parent.release, "new_rows": new, "replayed_rows": len(trained) - new}


def load_adapter(model: PeftModel, parent: Parent) -> None:
    assert parent.weights.folder is not None, "a release's weights are on disk"
    path = parent.weights.folder / "adapter_model.safetensors"
    result = set_peft_model_state_dict(model, load_file(path))
    if strays := result.unexpected_keys + [key for key in result.missing_keys if "lora_" in key]:
        raise StageError(
            f"{path} does not fit this recipe's adapter ({strays[0]}). "
            "Run once with --set train.warm_start=false."
        )


def _is_new(table: pa.Table, parent: Parent) -> np.ndarray:
    seen = pq.read_table(parent.trained_rows, columns=["id"])["id"].combine_chunks()
    return ~np.asarray(pc.is_in(table["id"], seen), bool)
