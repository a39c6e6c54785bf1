"""The `autotune_plan` and `checkpoint` stages."""

from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pkgutil import resolve_name

from pydantic import JsonValue

from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.core.stage import Reporter, Stage
from xtrain_dagster.recipe.schema import Recipe
from xtrain_dagster.stages.train.backends.checks import backend_dtype
from xtrain_dagster.stages.train.backends.trainers.table import BACKENDS
from xtrain_dagster.stages.train.checks import check_training
from xtrain_dagster.stages.train.devices import batch_pins
from xtrain_dagster.stages.train.environment import cpu_threads
from xtrain_dagster.stages.train.metrics import CheckpointMetrics, PlanMetrics
from xtrain_dagster.stages.train.pins import (
    CheckpointInputs,
    CheckpointJob,
    CheckpointPins,
    PlanPins,
)
from xtrain_dagster.stages.train.plan import PLAN
from xtrain_dagster.stages.train.precision import compute_dtype
from xtrain_dagster.stages.train.rewards import pin_rewards
from xtrain_dagster.stages.train.sampling.checks import pin_sampler
from xtrain_dagster.store.entry import Output

TIMED_LIBRARIES = (
    "torch",
    "transformers",
    "peft",
    "bitsandbytes",
    "liger-kernel",
    "flash-attn",
    "amd-aiter",
)


def _pin_plan(invocation: Invocation) -> PlanPins:
    check_training(invocation)
    recipe, train = invocation.recipe, invocation.recipe.train
    libraries: dict[str, JsonValue] = {}
    for name in TIMED_LIBRARIES:
        with suppress(PackageNotFoundError):
            libraries[name] = version(name)
    adapter = train.adapter
    chosen = {"gradient_checkpointing", "flash_attention"} & train.model_fields_set
    return PlanPins(
        model=invocation.base_model(),
        dtype=compute_dtype(recipe, invocation.device),
        threads=cpu_threads(recipe),
        device=invocation.device,
        libraries=libraries,
        fixed={
            "the adapter": adapter.model_dump(mode="json", exclude={"alpha"}) if adapter else None,
            "the speed settings": train.model_dump(mode="json", include=chosen),
        },
    )


def _pin_checkpoint(invocation: Invocation) -> CheckpointPins:
    check_training(invocation)
    recipe, device = invocation.recipe, invocation.device
    dtype = backend_dtype if recipe.train.backend in BACKENDS else compute_dtype
    model = invocation.base_model()
    return CheckpointPins(
        model=model,
        dtype=dtype(recipe, device),
        threads=cpu_threads(recipe),
        planned=_skip_plan(recipe) is None,
        rewards=pin_rewards(invocation.file),
        batch=batch_pins(recipe, device),
        sampler=pin_sampler(invocation),
        rounds_weights=recipe.train.adapter is None or model.base is not None,
    )


def _skip_plan(recipe: Recipe) -> str | None:
    if not recipe.autotune.enabled:
        return "autotune.enabled is false."
    if (backend := recipe.train.backend) in BACKENDS:
        return f"autotune measures the built-in trainer, and train.backend is {backend}."
    hardware = recipe.hardware
    on_a_node = hardware.gpus if recipe.wants_cards else hardware.cpu_processes
    if recipe.train.fsdp.enabled and (on_a_node != 1 or hardware.nodes > 1):
        return "autotune probes the whole model on one device, and train.fsdp shards it."
    return None


def build_checkpoint(job: CheckpointJob, reporter: Reporter) -> Output:
    trainer = "backends.build" if job.recipe.train.backend in BACKENDS else "checkpoint"
    return resolve_name(f"{__package__}.{trainer}:build")(job, reporter)


AUTOTUNE_PLAN = Stage(
    name="autotune_plan",
    description="The fastest settings that fit, measured on the real model before training.",
    version=4,
    build="xtrain_dagster.stages.train.autotune.build:build",
    pin=_pin_plan,
    metrics=PlanMetrics,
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
    leads_to_training=True,
    stale_after=("model.name", "model.revision"),
    copy=(PLAN, "autotune.plan_path"),
)

CHECKPOINT = Stage(
    name="checkpoint",
    description="The trained adapter or weights, with tokenizer, loss curve and telemetry.",
    version=2,
    build="xtrain_dagster.stages.train.stages:build_checkpoint",
    pin=_pin_checkpoint,
    inputs=CheckpointInputs,
    metrics=CheckpointMetrics,
    trains=True,
    libraries=(
        "xtrain_dagster.stages.train.checkpoint",
        "peft.tuners.lora.bnb",
        "transformers.models.auto.modeling_auto",
        "matplotlib.figure",
    ),
    reads=(
        "train",
        "meta.seed",
        "data.seq_len",
        "data.packing",
        # Weights that saw the values may hold them, though today's rows be the same.
        "data.redact.kinds",
        "data.redact.names",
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
        "train.method.sampler",  # What it comes to enters through the pins.
        "train.save_steps",
        "train.warm_start",  # When one takes place, the run adds it to the key.
    ),
    stale_after=(
        "train.batch",
        "hardware.gpus",
        "hardware.nodes",
        "hardware.cpu_processes",
        "train.method.sampler",
    ),
    placement=lambda _: "device",
)
