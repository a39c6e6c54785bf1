"""A study: a corpus, a budget in seconds, and the experiments along its IsoFLOP curves."""

import math
from bisect import bisect_left
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.record import Record
from xtrain_dagster.recipe.data import Data, Location
from xtrain_dagster.recipe.section import Section
from xtrain_dagster.recipe.telemetry import Telemetry
from xtrain_dagster.stages.scaling.config import (
    MAX_TRAIN_TOKENS,
    SEQ_LEN,
    AdamW,
    Architecture,
    Count,
    Dtype,
    Experiment,
    HeadDim,
    NotNegative,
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
FEWEST_SIZES = 3
"""For a parabola, and for a minimum with a neighbour on each side."""
FIXED_DATA_FIELDS = ("seq_len", "packing", "overlong")

Flops = Annotated[float, Field(ge=1, le=1e40), Numeric]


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


class Planned(Record):
    compute_budget: float
    config: Experiment


class Study(Section):
    data: Data
    tokenizer: Location | None = None
    budget_seconds: NotNegative = 43_200.0
    device: Literal["auto", "cpu"] = "auto"
    telemetry: Telemetry = Telemetry()
    compute_budgets: tuple[Flops, ...] = ()
    sizes_per_budget: Annotated[Count, Field(ge=FEWEST_SIZES, le=100)] = 5
    tokens_per_parameter: Positive = 20.0
    size_ratio: Annotated[float, Field(gt=1), Numeric] = 8.0
    target_flops: Flops | None = None
    models: Family = Family()
    training: SharedTraining = SharedTraining()

    @field_validator("data", mode="before")
    @classmethod
    def _a_path_alone_means_files(cls, data: object) -> object:
        data = {"path": data} if isinstance(data, str) else data
        if not isinstance(data, dict):
            return data
        if fixed := [name for name in FIXED_DATA_FIELDS if name in data]:
            raise ValueError(f"remove {fixed[0]}: a study cuts its text into runs of 512 tokens")
        return {"source": "local", **data} if "path" in data and "hf_id" not in data else data

    def lay_out(self) -> list[Planned]:
        """The cheapest curve first, so that a mistake shows early."""
        return [
            Planned(
                compute_budget=flops,
                config=self.training.experiment(self.models.member(heads), flops),
            )
            for flops in sorted({*self.compute_budgets})
            for heads in self._heads(flops)
        ]

    def _heads(self, flops: float) -> list[int]:
        """Distinct sizes, as near as the family allows to even steps in ln N."""
        middle, chosen = math.sqrt(flops / 6 / self.tokens_per_parameter), [0]
        for place in range(self.sizes_per_budget):
            wanted = middle * self.size_ratio ** (place / (self.sizes_per_budget - 1) - 0.5)
            chosen.append(max(chosen[-1] + 1, self.models.heads_near(wanted)))
        return chosen[1:]
