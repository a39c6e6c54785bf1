"""One experiment: an architecture, an optimizer and a number of tokens."""

import math
import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag, model_validator

from xtrain_dagster.stages.scaling import identity
from xtrain_dagster.stages.scaling.identity import Named

SEQ_LEN = 512
N_VAL_TOKENS = 2**18
MAX_TRAIN_TOKENS = 500_000_000_000
RESAMPLES = 200
"""For a fit's intervals, unless the user asks for more or fewer."""


def _numeric(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"should be a number, not {str(value).lower()}")
    # YAML takes 1e6 for text, although JSON and most people take it for a number.
    exponent = isinstance(value, str) and re.fullmatch(r"\d+\.?\d*[eE][-+]?\d+", value)
    return float(exponent[0]) if exponent else value


def _even(head_dim: int) -> int:
    if head_dim % 2:
        raise ValueError(f"should be even, because RoPE turns pairs of channels, not {head_dim}")
    return head_dim


def _divides_validation(size: int) -> int:
    if N_VAL_TOKENS % (SEQ_LEN * size):
        raise ValueError(
            f"{SEQ_LEN} × {size} does not divide the {N_VAL_TOKENS:,} validation tokens. "
            f"Use a power of two up to {N_VAL_TOKENS // SEQ_LEN}"
        )
    return size


Numeric = BeforeValidator(_numeric)
Count = Annotated[int, Field(gt=0), Numeric]
Seed = Annotated[int, Field(ge=0), Numeric]
Positive = Annotated[float, Field(gt=0), Numeric]
NotNegative = Annotated[float, Field(ge=0), Numeric]
BelowOne = Annotated[float, Field(ge=0, lt=1), Numeric]
Seconds = Annotated[float, Field(ge=1), Numeric]
HeadDim = Annotated[Count, AfterValidator(_even)]
ValBatchSize = Annotated[Count, AfterValidator(_divides_validation)]
Dtype = Literal["float32", "bfloat16"]


class Architecture(Named):
    TYPE = "cs336_scaling.training.model.config.BasicTransformerConfig"

    hidden_size: Count
    num_attention_heads: Count
    num_key_value_heads: Count
    head_dim: HeadDim
    intermediate_size: Count
    num_hidden_layers: Count
    vocab_size: Count
    rms_norm_eps: Positive
    rope_theta: Count
    attention_bias: bool
    tie_word_embeddings: bool
    dtype: Dtype

    @model_validator(mode="after")
    def _sizes_agree(self) -> Self:
        heads, hidden = self.num_attention_heads, self.hidden_size
        if hidden != heads * self.head_dim:
            raise ValueError(
                f"hidden_size is {hidden}, and should be num_attention_heads × head_dim, "
                f"{heads * self.head_dim}"
            )
        if self.num_key_value_heads != heads:
            raise ValueError(
                f"num_key_value_heads should equal num_attention_heads, {heads}: "
                "there is no grouped-query attention"
            )
        if self.intermediate_size < hidden:
            raise ValueError(f"intermediate_size should be at least hidden_size, {hidden}")
        return self

    @property
    def non_embedding_parameters(self) -> int:
        hidden = self.hidden_size
        biases = 4 * hidden if self.attention_bias else 0
        attention = 4 * hidden**2 + 2 * self.head_dim + biases
        block = attention + 3 * hidden * self.intermediate_size + 2 * hidden
        return self.num_hidden_layers * block + hidden

    @property
    def parameters(self) -> int:
        tables = 1 if self.tie_word_embeddings else 2
        return self.non_embedding_parameters + tables * self.vocab_size * self.hidden_size


class RateSchedule(Named):
    TYPE = "cs336_scaling.training.optimizer.WarmupCosineDecay"

    peak_value: Positive = 3e-4
    init_value: NotNegative = 0.0
    warmup_frac: BelowOne = 0.05
    final_lr_frac: Annotated[float, Field(ge=0, le=1), Numeric] = 0.1

    def rate(self, step: int, steps: int) -> float:
        """For a step counted from 0."""
        warmup = math.floor(steps * self.warmup_frac)
        if step < warmup:
            return self.init_value + (self.peak_value - self.init_value) * step / warmup
        left = (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
        return self.peak_value * (self.final_lr_frac + (1 - self.final_lr_frac) * left)


class Sgd(Named):
    TYPE = "cs336_scaling.training.optimizer.SGDConfig"

    lr_scheduler: RateSchedule
    grad_clip_norm: Positive | None = 1.0


class AdamW(Named):
    TYPE = "cs336_scaling.training.optimizer.AdamWConfig"

    lr_scheduler: RateSchedule = RateSchedule()
    grad_clip_norm: Positive | None = 1.0
    weight_decay: NotNegative = 0.01
    beta1: BelowOne = 0.9
    beta2: BelowOne = 0.95
    eps: Positive = 1e-8
    eps_root: NotNegative = 1e-8


def _optimizer_kind(given: object) -> str:
    """The config has no tag, so whatever can be SGD is."""
    if isinstance(given, dict):
        return "Sgd" if "lr_scheduler" in given and {*given} <= {*Sgd.model_fields} else "AdamW"
    return "Sgd" if isinstance(given, Sgd) else "AdamW"


Optimizer = Annotated[
    Annotated[Sgd, Tag("Sgd")] | Annotated[AdamW, Tag("AdamW")], Discriminator(_optimizer_kind)
]


def optimizer_warnings(optimizer: Sgd | AdamW) -> list[str]:
    if isinstance(optimizer, AdamW):
        return []
    return [
        "optimizer_config is read as SGD, only because it has lr_scheduler and no AdamW key. "
        "For AdamW, add one, such as weight_decay: 0.01."
    ]


class Experiment(Named):
    TYPE = "cs336_scaling.training.training_config.TrainingConfig"

    architecture_config: Architecture
    optimizer_config: Optimizer
    train_batch_size: Count
    val_batch_size: ValBatchSize
    total_train_tokens: Annotated[int, Field(gt=0, le=MAX_TRAIN_TOKENS), Numeric]
    n_evals: Count = 16
    max_runtime_seconds: Seconds
    model_seed: Seed = 0

    @model_validator(mode="after")
    def _tokens_divide(self) -> Self:
        tokens, step = self.total_train_tokens, self.tokens_per_optimizer_step
        chunk = step * self.n_evals
        remedy = f"Try total_train_tokens: {max(1, tokens // chunk) * chunk}"
        if tokens % step:
            raise ValueError(
                f"total_train_tokens should be a multiple of {SEQ_LEN} × train_batch_size, "
                f"{step:,}. {remedy}"
            )
        if tokens % chunk:
            raise ValueError(
                f"n_evals, {self.n_evals}, should divide the {self.total_optimizer_steps:,} "
                f"optimizer steps. {remedy}"
            )
        return self

    @property
    def tokens_per_optimizer_step(self) -> int:
        return SEQ_LEN * self.train_batch_size

    @property
    def total_optimizer_steps(self) -> int:
        return self.total_train_tokens // self.tokens_per_optimizer_step

    @property
    def parameters(self) -> int:
        return self.architecture_config.parameters

    @property
    def flops(self) -> int:
        """6·N·D, with every parameter counted in N."""
        return 6 * self.parameters * self.total_train_tokens

    @property
    def unique_id(self) -> str:
        return identity.unique_id(self)

    def derived(self) -> dict[str, int | str]:
        return {
            "unique_id": self.unique_id,
            "parameters": self.parameters,
            "non_embedding_parameters": self.architecture_config.non_embedding_parameters,
            "flops": self.flops,
            "optimizer": "SGD" if isinstance(self.optimizer_config, Sgd) else "AdamW",
            "seq_len": SEQ_LEN,
            "n_val_tokens": N_VAL_TOKENS,
            "tokens_per_optimizer_step": self.tokens_per_optimizer_step,
            "total_optimizer_steps": self.total_optimizer_steps,
            "eval_every_tokens": self.total_train_tokens // self.n_evals,
            "optimizer_steps_per_eval": self.total_optimizer_steps // self.n_evals,
        }
