"""A study's own stages, and the recipe through which it uses the ordinary ones."""

from pathlib import Path

from pydantic import JsonValue

from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.core.builder import Builder
from xtrain_dagster.core.graph import Graph
from xtrain_dagster.core.inputs import Inputs
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.core.stage import Job, Pins, Stage
from xtrain_dagster.models.weights import Weights
from xtrain_dagster.recipe.evaluation import NO_GATE
from xtrain_dagster.recipe.load import RecipeFile
from xtrain_dagster.recipe.schema import Recipe
from xtrain_dagster.stages.data.stages import DATASET_SHARDS, SOURCE_ROWS, TOKEN_SHARDS
from xtrain_dagster.stages.evaluate.stages import EVAL_ITEMS
from xtrain_dagster.stages.scaling.catalog import StudyFile
from xtrain_dagster.stages.scaling.config import SEQ_LEN, Experiment
from xtrain_dagster.stages.train.precision import Dtype
from xtrain_dagster.store.entry import Entry, Metrics
from xtrain_dagster.telemetry.summary import TimeMetrics

TOKENIZER_FOLDER = "tokenizer"


class TokenizerPins(Pins):
    vocab_size: int
    given: Weights | None = None
    file: Path | None = None
    """A `tokenizer.json` that stands alone."""

    def content(self) -> dict[str, JsonValue]:
        given = self.given.identity if self.given else None
        return {"the size": self.vocab_size, "the tokenizer": given}


class ExperimentPins(Pins):
    config: Experiment
    dtype: Dtype
    threads: int

    def content(self) -> dict[str, JsonValue]:
        return {"the experiment": self.config.unique_id, "the dtype": self.dtype}


class TokenizerInputs(Inputs):
    dataset_shards: Entry | None
    """None where the tokenizer is given."""


class SequenceInputs(Inputs):
    token_shards: Entry


class ExperimentInputs(Inputs):
    sequences: Entry


ExperimentJob = Job[ExperimentPins, ExperimentInputs]


class TokenizerMetrics(Metrics):
    tokens: int


class SequenceMetrics(Metrics):
    train_tokens: int


class ExperimentMetrics(TimeMetrics):
    final_loss: float
    val_losses: list[float]
    used_runtime_seconds: float
    parameters: int
    tokens: int
    steps: int
    optimizer: str
    device: str
    dtype: str


TOKENIZER: Stage[Pins] = Stage(
    name="tokenizer",
    description="A byte-level BPE of the training rows, or the given tokenizer.",
    version=1,
    build=f"{__package__}.tokenizer:build",
    inputs=TokenizerInputs,
    metrics=TokenizerMetrics,
    placement=lambda _: "worker",
)
SEQUENCES: Stage[Pins] = Stage(
    name="sequences",
    description="The rows end to end, cut into sequences of 512 tokens.",
    version=1,
    build=f"{__package__}.sequences:build",
    inputs=SequenceInputs,
    metrics=SequenceMetrics,
)
EXPERIMENT: Stage[Pins] = Stage(
    name="experiment",
    description="One model trained from scratch, and its validation losses.",
    version=1,
    build=f"{__package__}.training:build",
    inputs=ExperimentInputs,
    metrics=ExperimentMetrics,
    placement=lambda _: "device",
)
_ORDER = (SOURCE_ROWS, EVAL_ITEMS, DATASET_SHARDS, TOKENIZER, TOKEN_SHARDS, SEQUENCES, EXPERIMENT)
STUDY = Graph({stage.name: stage for stage in _ORDER})


def builder_for(invocation: Invocation, stage: Stage[Pins], pins: Pins, *inputs: Entry) -> Builder:
    """For one of a study's own stages, whose pins and inputs do not follow from the recipe."""
    entries = {entry.manifest.kind: entry for entry in inputs}
    return Builder(STUDY, invocation, pins={stage.name: pins}, entries=entries)


def recipe_for(
    file: StudyFile,
    config: Experiment | None = None,
    *,
    tokenizer: Path | None = None,
    eval_split: float | None = None,
) -> RecipeFile:
    """Continued pretraining, in one pass over the rows in their order."""
    study = file.study
    train: dict[str, object] = {"backend": "trl_local", "method": {"kind": "cpt"}, "shuffle": False}
    if config:
        train |= {
            "precision": config.architecture_config.dtype,
            "optimizer": {"grad_clip": config.optimizer_config.grad_clip_norm or 0},
            "schedule": {"epochs": 1},
            "batch": {"per_device": config.train_batch_size, "grad_accum": 1},
        }
    data = {"seq_len": SEQ_LEN, "packing": False, "eval_split": study.data.eval_split or eval_split}
    content = {
        "meta": {"project": file.name, "run_name": config.unique_id if config else file.name},
        "hardware": {"name": "local", "gpus": 0 if study.device == "cpu" else 1},
        "autotune": {"enabled": False},
        "model": {"name": str(tokenizer or "from-scratch"), "torch_dtype": "float32"},
        "data": study.data.model_copy(update=data),
        "train": train,
        "eval": NO_GATE,
        "telemetry": study.telemetry,
    }
    recipe = Recipe.model_validate(content)
    # No recipe's name has a hyphen, so the two never share their notes.
    name = f"study-{file.name}"
    digest = hash_value(recipe.model_dump(mode="json"))
    return RecipeFile(name=name, path=file.path, sha256=digest, recipe=recipe)
