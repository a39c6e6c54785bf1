"""From a size and an amount of compute to a valid experiment."""

import math
from bisect import bisect_left
from typing import Annotated, Self

from pydantic import Field

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.recipe.section import Section
from xtrain_dagster.stages.scaling.config import (
    MAX_TRAIN_TOKENS,
    SEQ_LEN,
    AdamW,
    Architecture,
    Count,
    Dtype,
    Experiment,
    HeadDim,
    Numeric,
    Optimizer,
    Positive,
    Seconds,
    Seed,
    ValBatchSize,
)

MOST_HEADS = 2**20
ROUNDING = 0.02
"""How far whole steps may move a run's compute from its budget."""


class Family(Section):
    """Models that differ in their number of heads, from which all other sizes follow."""

    vocab_size: Count = 32000
    head_dim: HeadDim = 64
    width_per_layer: Positive = 50.0
    min_layers: Count = 2
    mlp_ratio: Annotated[float, Field(ge=1), Numeric] = 8 / 3
    rms_norm_eps: Positive = 1e-6
    rope_theta: Count = 1_000_000
    attention_bias: bool = False
    tie_word_embeddings: bool = False
    dtype: Dtype = "bfloat16"

    @classmethod
    def like(cls, model: Architecture) -> Self:
        return cls(
            **model.model_dump(include={*cls.model_fields}),
            width_per_layer=model.hidden_size / model.num_hidden_layers,
            min_layers=1,
            mlp_ratio=model.intermediate_size / model.hidden_size,
        )

    def member(self, heads: int) -> Architecture:
        hidden = heads * self.head_dim
        return Architecture(
            **self.model_dump(include={*Architecture.model_fields}),
            hidden_size=hidden,
            num_attention_heads=heads,
            num_key_value_heads=heads,
            intermediate_size=round(self.mlp_ratio * heads) * self.head_dim,
            num_hidden_layers=max(self.min_layers, round(hidden / self.width_per_layer)),
        )

    def heads_near(self, parameters: float) -> int:
        def size(heads: int) -> int:
            return self.member(heads).parameters

        above = bisect_left(range(MOST_HEADS), parameters, lo=1, key=size)
        return min(max(1, above - 1), above, key=lambda n: abs(math.log(size(n) / parameters)))


class SharedTraining(Section):
    """What all the experiments of a study share, beyond the family."""

    optimizer_config: Optimizer = AdamW()
    reference_width: Count | None = None
    """If set, the learning rates hold for this `hidden_size`, and go as its inverse."""
    train_batch_size: Count = 128
    val_batch_size: ValBatchSize = 32
    n_evals: Count = 16
    max_runtime_seconds: Seconds = 3600.0
    model_seed: Seed = 0

    @classmethod
    def like(cls, config: Experiment) -> Self:
        return cls(**{name: value for name, value in config if name in cls.model_fields})

    def experiment(self, model: Architecture, flops: float) -> Experiment:
        """With the tokens that spend `flops`, in whole steps between validations."""
        chunk, wanted = SEQ_LEN * self.train_batch_size * self.n_evals, flops / 6 / model.parameters
        tokens = round(wanted / chunk) * chunk
        gives = f"{flops:.3g} FLOPs give {model.parameters:,} parameters {wanted:,.0f} tokens"
        if tokens > MAX_TRAIN_TOKENS:
            raise UsageError(f"{gives}, and an experiment may have {MAX_TRAIN_TOKENS:,}.")
        if abs(tokens - wanted) > ROUNDING * wanted:
            raise UsageError(
                f"{gives}, which is not within {ROUNDING:.0%} of a multiple of {SEQ_LEN} × "
                f"train_batch_size × n_evals, {chunk:,}. Lower either, or raise the compute."
            )
        optimizer = self.optimizer_config.model_dump()
        if self.reference_width:
            for rate in ("peak_value", "init_value"):
                optimizer["lr_scheduler"][rate] *= self.reference_width / model.hidden_size
        shared = self.model_dump(exclude={"optimizer_config", "reference_width"})
        own = {"architecture_config": model, "optimizer_config": optimizer}
        return Experiment.model_validate({**shared, **own, "total_train_tokens": tokens})
