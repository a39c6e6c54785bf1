"""What the training stages freeze when a run begins, and what they read."""

from pydantic import JsonValue

from xtrain_dagster.base.device import Device
from xtrain_dagster.core.inputs import Awaited, AwaitedIfAny, Inputs
from xtrain_dagster.core.stage import Job, Pins
from xtrain_dagster.models.weights import Weights, keyed_dtype
from xtrain_dagster.stages.train.precision import Dtype
from xtrain_dagster.stages.train.sampler_choice import Sampler
from xtrain_dagster.store.entry import Entry


class TrainerPins(Pins):
    model: Weights
    dtype: Dtype
    """What to compute in when there is no plan."""
    threads: int


class PlanPins(TrainerPins):
    device: Device
    libraries: dict[str, JsonValue]
    fixed: dict[str, JsonValue]
    """What shapes the probe: the adapter, and the choices that the recipe makes itself."""

    def content(self) -> dict[str, JsonValue]:
        return {
            "the model": self.model.identity,
            "the device": self.device.model_dump(mode="json"),
            "the number of threads": self.threads,
            "the library versions": self.libraries,
            **self.fixed,
        }


class CheckpointPins(TrainerPins):
    planned: bool
    rewards: dict[str, str]
    batch: dict[str, JsonValue]
    sampler: Sampler | None = None
    """For a method that samples."""
    rounds_weights: bool = False
    """Whole weights are rounded to the dtype: a full model's export, or a release's merge."""

    def content(self) -> dict[str, JsonValue]:
        content: dict[str, JsonValue] = {"the model": self.model.identity}
        if self.rounds_weights and self.dtype != "float32":
            content["the dtype"] = keyed_dtype(self.dtype)
        elif not self.planned:
            content["the dtype"] = self.dtype
        content |= {f"the reward {name}": digest for name, digest in self.rewards.items()}
        if self.sampler == "vllm":
            content["the sampler"] = self.sampler
        return content | self.batch


class CheckpointInputs(Inputs):
    token_shards: Entry
    autotune_plan: Entry | None
    data_check: Awaited
    judge_test: AwaitedIfAny


CheckpointJob = Job[CheckpointPins, CheckpointInputs]


def starting_weights(job: CheckpointJob) -> Weights:
    """A warm start of an adapter begins with the base model, and loads the adapter into it."""
    return job.parent.weights if job.parent and not job.recipe.train.adapter else job.pins.model
