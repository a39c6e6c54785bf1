"""A study's own stages, and the recipe through which it uses the ordinary ones."""

from collections.abc import Mapping
from pathlib import Path

from pydantic import JsonValue

from xtrain_dagster.hashing import hash_value
from xtrain_dagster.models.weights import Weights
from xtrain_dagster.origin import current_origin
from xtrain_dagster.pipeline.launch import Launch
from xtrain_dagster.pipeline.run import Execute
from xtrain_dagster.pipeline.stage import Job, Pins, Placement, Stage
from xtrain_dagster.recipe.load import RecipeFile
from xtrain_dagster.recipe.schema import Recipe
from xtrain_dagster.scaling.catalog import StudyFile
from xtrain_dagster.scaling.config import SEQ_LEN, Experiment
from xtrain_dagster.store.entry import Entry, Ingredients, Output
from xtrain_dagster.train.precision import Dtype

TOKENIZER_FOLDER = "tokenizer"
STAGES: dict[str, tuple[str, Placement, int]] = {
    "tokenizer": ("A byte-level BPE of the training rows, or the given tokenizer.", "worker", 1),
    "sequences": ("The rows end to end, cut into sequences of 512 tokens.", "inline", 1),
    "experiment": ("One model trained from scratch, and its validation losses.", "device", 1),
}
"""Each is built by the module of its name: its description, its placement and its version."""
MODULES = {"experiment": "training"}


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


def stage_of(name: str, pins: Pins) -> Stage[Pins]:
    description, placement, version = STAGES[name]
    build = f"{__package__}.{MODULES.get(name, name)}:build"
    return Stage(name, description, version, build, lambda _: pins, placement=lambda _: placement)


def ingredients_of(name: str, pins: Pins, inputs: Mapping[str, Entry]) -> Ingredients:
    identities = {source: entry.identity for source, entry in inputs.items()}
    return Ingredients(version=STAGES[name][2], pinned=pins.content(), inputs=identities)


def obtain(
    launch: Launch, name: str, pins: Pins, inputs: Mapping[str, Entry], execute: Execute
) -> Entry:
    ingredients = ingredients_of(name, pins, inputs)

    def build(out: Path) -> Output:
        output = execute(stage_of(name, pins), Job(launch, pins, inputs, ingredients.key, out))
        return output.model_copy(update={"origin": current_origin(launch.device)})

    return launch.store.obtain(name, ingredients, build)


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
        "eval": {
            "harness": {"tasks": []},
            "regression": {"per_task": {"validation_loss": "report_only"}},
        },
        "telemetry": study.telemetry,
    }
    recipe = Recipe.model_validate(content)
    # No recipe's name has a hyphen, so the two never share their notes.
    name = f"study-{file.name}"
    digest = hash_value(recipe.model_dump(mode="json"))
    return RecipeFile(name=name, path=file.path, sha256=digest, recipe=recipe)
