"""What a translation is given, and what it gives."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
from safetensors.torch import load_file
from torch import Tensor

from xtrain_dagster.base.device import Device
from xtrain_dagster.models.weights import Weights
from xtrain_dagster.programs.places import Place
from xtrain_dagster.recipe.schema import Recipe
from xtrain_dagster.stages.train.backends.feed import Feed
from xtrain_dagster.stages.train.backends.inside.orders import SNAPSHOTS, STATES, Event, read_event
from xtrain_dagster.stages.train.batches import FEWEST_VALIDATIONS
from xtrain_dagster.stages.train.precision import Dtype

BASE, TOKENIZER = "base", "tokenizer"
"""In the work folder, which is the program's working directory."""
IN_CONTAINER = Path("/xtrain")
INSIDE = "xtrain_dagster.stages.train.backends.inside"

Config = dict[str, Any]


@dataclass(frozen=True)
class TrainingTask:
    recipe: Recipe
    device: Device
    dtype: Dtype
    place: Place
    versions: Mapping[str, str]
    work: Path
    start_from: Weights
    model_config: Config
    feed: Feed
    pad_id: int
    validation: pa.Table | None
    modules: tuple[str, ...] = ()
    """What the adapter adapts, as found in this model."""
    parameters: tuple[str, ...] = ()
    """Fused experts that it adapts."""
    layer_classes: tuple[str, ...] = ()
    start: int = 0
    """Steps that earlier attempts took and saved."""

    @property
    def total(self) -> int:
        return len(self.feed.steps)

    @property
    def root(self) -> Path:
        """The work folder as the program sees it."""
        return IN_CONTAINER if self.place.image else self.work

    @property
    def warmup(self) -> int:
        schedule = self.recipe.train.schedule
        if schedule.warmup_steps is not None:
            return schedule.warmup_steps
        return math.ceil(self.total * schedule.warmup_ratio)

    @property
    def recomputes(self) -> bool:
        train = self.recipe.train
        is_asked = "gradient_checkpointing" in train.model_fields_set
        return train.gradient_checkpointing and (is_asked or self.device.kind != "cpu")


def quarters(task: TrainingTask) -> list[int]:
    count = FEWEST_VALIDATIONS if task.validation else 1
    return sorted({math.ceil(task.total * n / count) for n in range(1, count + 1)})


def read_tensors(folder: Path) -> dict[str, Tensor]:
    files = sorted(folder.glob("*.safetensors"))
    return {name: tensor for path in files for name, tensor in load_file(path).items()}


@dataclass(frozen=True)
class Backend:
    """The defaults suit a program that runs xtrain's code from `inside`."""

    translate: Callable[[TrainingTask], Config]
    command: Callable[[TrainingTask, str], list[str]]
    """Given the name of the configuration's file."""
    variables: Callable[[TrainingTask], dict[str, str]] = lambda _: {}
    read: Callable[[str], Event | None] = read_event
    snapshots: Callable[[TrainingTask], list[int]] = quarters
    """The steps whose weights are kept, to be validated."""
    snapshot: Callable[[TrainingTask, int], Path] = lambda task, step: (
        task.work / SNAPSHOTS / str(step)
    )
    state: Callable[[TrainingTask, int], Path] = lambda task, n: (
        task.work / STATES / f"checkpoint-{n}"
    )
    weights: Callable[[TrainingTask, Path], dict[str, Tensor]] = lambda _, folder: read_tensors(
        folder
    )
    """A snapshot's tensors, named as transformers or PEFT would save them."""
    prepare: Callable[[TrainingTask], None] | None = None
    """Writes the rows, for a program that cannot read the usual files."""
    resumes: Callable[[TrainingTask], bool] = lambda _: True
