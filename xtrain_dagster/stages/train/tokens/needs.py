"""The tokens that a run's rows have the model read, and those that they have it write."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow.parquet as pq
from transformers import PreTrainedTokenizerBase

from xtrain_dagster.models.added_tokens import users_tokens
from xtrain_dagster.models.config import read_settings
from xtrain_dagster.models.hub import ADAPTER_CONFIG
from xtrain_dagster.models.stopping import stop_tokens
from xtrain_dagster.recipe.methods import Reinforcement
from xtrain_dagster.stages.train.devices import BUILT_IN
from xtrain_dagster.stages.train.pins import CheckpointJob

MOST_NAMED = 5


@dataclass(frozen=True)
class Needs:
    tokenizer: PreTrainedTokenizerBase
    read: set[int]
    written: set[int]
    users: set[int]
    """Those of them that a user added. Random rows look like learnt ones, so all are trained."""
    stops: list[int]
    samples: bool
    """The model writes its own replies, and any one of `stops` ends them."""
    inherited: dict[str, list[int]]
    """By layer, the tokens that were trained in the adapter which a warm start continues."""
    obstacle: tuple[str, str] | None
    """What cannot take the rows of single tokens, and the setting that can."""

    def names(self, tokens: Iterable[int]) -> str:
        texts = self.tokenizer.convert_ids_to_tokens(sorted(tokens))
        more = f" and {len(texts) - MOST_NAMED:,} more" if len(texts) > MOST_NAMED else ""
        return ", ".join(map(str, texts[:MOST_NAMED])) + more


def needs_of(job: CheckpointJob, tokenizer: PreTrainedTokenizerBase) -> Needs:
    read, written = set[int](), set[int]()
    for path in sorted(job.inputs.token_shards.path.glob("train-*.parquet")):
        file = pq.ParquetFile(path)
        names = [name for name in file.schema_arrow.names if name.endswith(("_ids", "_mask"))]
        for batch in file.iter_batches(batch_size=4096, columns=names):
            columns = {name: np.asarray(batch[name].flatten()) for name in names}
            mask = columns.pop("loss_mask", None)
            for name, ids in columns.items():
                read |= _distinct(ids)
                if name != "prompt_ids":
                    written |= _distinct(ids if mask is None else ids[mask])
    stops = stop_tokens(job.pins.model, tokenizer)
    return Needs(
        tokenizer=tokenizer,
        read=read,
        written=written,
        users=users_tokens(tokenizer, stops) & read,
        stops=stops,
        samples=isinstance(job.recipe.train.method, Reinforcement),
        inherited=_inherited(job),
        obstacle=_obstacle(job),
    )


def _distinct(ids: np.ndarray) -> set[int]:
    return set(np.flatnonzero(np.bincount(ids)).tolist())


def _inherited(job: CheckpointJob) -> dict[str, list[int]]:
    if not (job.parent and job.parent.weights.folder):
        return {}
    config = read_settings(job.parent.weights.folder / ADAPTER_CONFIG)
    return config.get("trainable_token_indices") or {}


def _obstacle(job: CheckpointJob) -> tuple[str, str] | None:
    if (backend := job.recipe.train.backend) not in BUILT_IN:
        return backend, "train.backend: trl_local"
    if job.pins.sampler == "vllm":
        return "an adapter that vLLM samples from", "train.method.sampler: transformers"
    return None
