"""The `autotune_plan` and `checkpoint` stages."""

from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pkgutil import resolve_name

from pydantic import JsonValue

from xtrain_dagster.backends.capabilities import BACKENDS
from xtrain_dagster.backends.checks import backend_dtype
from xtrain_dagster.device import Device
from xtrain_dagster.models.weights import Weights
from xtrain_dagster.pipeline.launch import Launch
from xtrain_dagster.pipeline.stage import Job, Pins, Reporter, Stage
from xtrain_dagster.recipe.schema import Recipe
from xtrain_dagster.store.entry import Output
from xtrain_dagster.train.checks import check_training
from xtrain_dagster.train.devices import batch_pins, why_no_plan
from xtrain_dagster.train.environment import cpu_threads
from xtrain_dagster.train.precision import Dtype, compute_dtype
from xtrain_dagster.train.rewards import pin_rewards

TIMED_LIBRARIES = (
    "torch",
    "transformers",
    "peft",
    "bitsandbytes",
    "liger-kernel",
    "flash-attn",
    "amd-aiter",
)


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

    def content(self) -> dict[str, JsonValue]:
        return {
            "the model": self.model.identity,
            **({} if self.planned else {"the dtype": self.dtype}),
            **{f"the reward {name}": digest for name, digest in self.rewards.items()},
            **self.batch,
        }


def _pin_plan(launch: Launch) -> PlanPins:
    check_training(launch)
    recipe, train = launch.recipe, launch.recipe.train
    libraries: dict[str, JsonValue] = {}
    for name in TIMED_LIBRARIES:
        with suppress(PackageNotFoundError):
            libraries[name] = version(name)
    adapter = train.adapter
    chosen = {"gradient_checkpointing", "flash_attention"} & train.model_fields_set
    return PlanPins(
        model=launch.base_model(),
        dtype=compute_dtype(recipe, launch.device),
        threads=cpu_threads(recipe),
        device=launch.device,
        libraries=libraries,
        fixed={
            "the adapter": adapter.model_dump(mode="json", exclude={"alpha"}) if adapter else None,
            "the speed settings": train.model_dump(mode="json", include=chosen),
        },
    )


def _pin_checkpoint(launch: Launch) -> CheckpointPins:
    check_training(launch)
    recipe, device = launch.recipe, launch.device
    dtype = backend_dtype if recipe.train.backend in BACKENDS else compute_dtype
    return CheckpointPins(
        model=launch.base_model(),
        dtype=dtype(recipe, device),
        threads=cpu_threads(recipe),
        planned=_skip_plan(recipe) is None,
        rewards=pin_rewards(launch.file),
        batch=batch_pins(recipe, device),
    )


def _skip_plan(recipe: Recipe) -> str | None:
    if not recipe.autotune.enabled:
        return "autotune.enabled is false."
    if (backend := recipe.train.backend) in BACKENDS:
        return f"autotune measures the built-in trainer, and train.backend is {backend}."
    return why_no_plan(recipe)


def build_checkpoint(job: Job[CheckpointPins], reporter: Reporter) -> Output:
    trainer = "backends.build" if job.recipe.train.backend in BACKENDS else "train.checkpoint"
    return resolve_name(f"xtrain_dagster.{trainer}:build")(job, reporter)


AUTOTUNE_PLAN = Stage(
    name="autotune_plan",
    description="The fastest settings that fit, measured on the real model before training.",
    version=3,
    build="xtrain_dagster.train.autotune:build",
    pin=_pin_plan,
    reads=(
        "autotune.budget_seconds",
        "data.seq_len",
        "model.attn_implementation",
        "model.torch_dtype",
        "train.batch",
        "train.method.kind",
        "train.optimizer.name",
        "train.precision",
    ),
    placement=lambda _: "device",
    skip=_skip_plan,
)

CHECKPOINT = Stage(
    name="checkpoint",
    description="The trained adapter or weights, with tokenizer, loss curve and telemetry.",
    version=1,
    build="xtrain_dagster.train.stages:build_checkpoint",
    pin=_pin_checkpoint,
    inputs=("token_shards", "autotune_plan"),
    waits_for=("data_check",),
    reads=(
        "train",
        "meta.seed",
        "data.seq_len",
        "data.packing",
        "model.attn_implementation",
        "model.torch_dtype",
    ),
    # These change how a run goes and not what it learns, so they retrain nothing.
    ignores=(
        "train.batch",  # With train.fsdp, it enters through the pins.
        "train.cpu_throttle",
        "train.env",
        "train.flash_attention",
        "train.fsdp",
        "train.gradient_checkpointing",
        "train.logging_steps",
        "train.save_steps",
        "train.warm_start",  # When one takes place, the run adds it to the key.
    ),
    placement=lambda _: "device",
)
