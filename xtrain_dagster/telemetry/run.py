"""Telemetry for a recipe: its `telemetry` section, filled in with what the run knows."""

import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from xtrain_dagster.base.device import Device
from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.base.version import VERSION
from xtrain_dagster.recipe.fields import flatten
from xtrain_dagster.recipe.schema import Recipe
from xtrain_dagster.recipe.telemetry import Exporter, Mlflow, Wandb
from xtrain_dagster.telemetry.config import OneLoggerConfig, TrainingTelemetryConfig
from xtrain_dagster.telemetry.hardware import memory_gauge, peak_tflops
from xtrain_dagster.telemetry.journal import read_journal
from xtrain_dagster.telemetry.recorder import Recorder

JOURNAL = "telemetry.jsonl"

_AFFECT_SPEED = (
    "model.name",
    "model.attn_implementation",
    "model.torch_dtype",
    "hardware.gpus",
    "data.seq_len",
    "data.packing",
    "train.backend",
    "train.method",
    "train.optimizer.name",
    "train.precision",
    "train.gradient_checkpointing",
    "train.flash_attention",
    "train.fsdp",
    "train.cpu_throttle",
    "train.env",
    "telemetry.save_checkpoint_strategy",
)


def open_telemetry(
    recipe: Recipe,
    device: Device,
    path: Path,
    *,
    log: Callable[[str], None],
    world_size: int = 1,
    clock: Callable[[], float] | None = None,
    peak_memory: Callable[[], int] | None = None,
) -> Recorder:
    """Start a job. `path` outlasts it: a resumed job appends there and keeps the session tag."""
    section = recipe.telemetry
    config = OneLoggerConfig(
        application_name=section.application_name or recipe.meta.project.strip() or "xtrain",
        run_name=recipe.meta.run_name,
        world_size_or_fn=section.world_size or world_size,
        session_tag_or_fn=section.session_tag or _session_tag(path),
        is_baseline_run_or_fn=section.is_baseline_run,
        enable_for_current_rank=section.enable_for_current_rank,
        summary_data_schema_version=section.summary_data_schema_version,
        error_handling_strategy=section.error_handling_strategy,
    )
    recorder = Recorder(
        config,
        path,
        exporters=[_in_project(each, recipe.meta.project) for each in section.exporters],
        flush_seconds=section.flush_seconds,
        log=log,
        clock=clock,
        peak_memory=peak_memory or memory_gauge(device),
    )
    if "is_test_iterations_enabled" in section.model_fields_set:
        recorder.notify(
            "telemetry.is_test_iterations_enabled did not apply, because the trainer runs "
            "no test loop: the checkpoint is scored by a later stage."
        )
    if section.peak_tflops and not section.is_log_throughput_enabled:
        recorder.notify(
            "telemetry.peak_tflops did not apply, because is_log_throughput_enabled is false."
        )
    return recorder


def training_config(
    recipe: Recipe,
    device: Device,
    *,
    dtype: str,
    global_batch_size: int,
    micro_batch_size: int,
    steps: int,
    seq_length: float,
    flops_per_token: int,
) -> TrainingTelemetryConfig:
    """`seq_length` is a sample's mean number of real tokens. The recipe's own figures win."""
    section = recipe.telemetry
    length = section.seq_length or max(1, round(seq_length))
    tag = section.perf_tag or _perf_tag(recipe, device, dtype, global_batch_size, micro_batch_size)
    return TrainingTelemetryConfig(
        perf_tag_or_fn=tag if isinstance(tag, str) else list(tag),
        global_batch_size_or_fn=section.global_batch_size or global_batch_size,
        micro_batch_size_or_fn=section.micro_batch_size or micro_batch_size,
        seq_length_or_fn=length,
        flops_per_sample_or_fn=section.flops_per_sample or flops_per_token * length,
        flops_per_token=None if section.flops_per_sample else flops_per_token,
        train_iterations_target_or_fn=section.train_iterations_target or steps,
        train_samples_target_or_fn=section.train_samples_target or steps * global_batch_size,
        log_every_n_train_iterations=section.log_every_n_train_iterations,
        is_log_throughput_enabled_or_fn=section.is_log_throughput_enabled,
        is_train_iterations_enabled_or_fn=section.is_train_iterations_enabled,
        is_validation_iterations_enabled_or_fn=section.is_validation_iterations_enabled,
        is_test_iterations_enabled_or_fn=section.is_test_iterations_enabled,
        is_save_checkpoint_enabled_or_fn=section.is_save_checkpoint_enabled,
        save_checkpoint_strategy=section.save_checkpoint_strategy,
        custom_metadata=section.custom_metadata,
        peak_tflops=section.peak_tflops or peak_tflops(device, dtype),
        no_peak_reason=f"xtrain knows no {dtype} peak for {device.name}; set telemetry.peak_tflops",
    )


def _perf_tag(recipe: Recipe, device: Device, dtype: str, batch: int, micro_batch: int) -> str:
    settings = flatten(recipe, _AFFECT_SPEED)
    digest = hash_value([settings, device.name, dtype, batch, micro_batch, VERSION])
    return f"{Path(recipe.model.name).name}-{recipe.train.method.kind}-{digest[:8]}"


def _session_tag(path: Path) -> str:
    with suppress(OSError):  # the recorder says that the file is out of reach
        for line in read_journal(path):
            if line.name == "one_logger_initialization":
                return str(line.attributes["session_tag"])
    return uuid.uuid4().hex


def _in_project(exporter: Exporter, project: str) -> Exporter:
    if isinstance(exporter, Mlflow):
        return exporter.model_copy(update={"experiment": exporter.experiment or project})
    if isinstance(exporter, Wandb):
        return exporter.model_copy(update={"project": exporter.project or project})
    return exporter
