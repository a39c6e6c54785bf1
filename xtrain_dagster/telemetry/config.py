"""Telemetry's settings in Python, under nv-one-logger's names.

A setting passed as `<name>_or_fn` is a value or a callable, and is read back as `<name>`.
A callable is called again on every read.
"""

from collections.abc import Callable
from typing import Generic, Self, TypeVar

from pydantic import BaseModel, ConfigDict, model_validator

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.recipe.telemetry import ErrorHandling, Metadata, SaveStrategy

T = TypeVar("T")


class TelemetryError(UsageError):
    """A setting breaks a rule, or the recorder was called out of order."""


class _Read(Generic[T]):
    def __set_name__(self, owner: type, name: str) -> None:
        self.field = f"{name}_or_fn"

    def __get__(self, config: object, owner: type) -> T:
        value = getattr(config, self.field)
        return value() if callable(value) else value


class _Config(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", ignored_types=(_Read,))


def require_positive(name: str, value: float | None, when: str = "") -> None:
    if value is None or not value > 0:
        raise TelemetryError(f"Telemetry's {name} must be above 0{when}, not {value}.")


class TrainingTelemetryConfig(_Config):
    perf_tag_or_fn: str | list[str] | Callable[[], str | list[str]]
    global_batch_size_or_fn: int | Callable[[], int]
    micro_batch_size_or_fn: int | Callable[[], int] | None = None
    seq_length_or_fn: int | Callable[[], int] | None = None
    flops_per_sample_or_fn: int | Callable[[], int] | None = None
    train_iterations_target_or_fn: int | Callable[[], int] | None = None
    train_samples_target_or_fn: int | Callable[[], int] | None = None
    is_log_throughput_enabled_or_fn: bool | Callable[[], bool] = False
    is_train_iterations_enabled_or_fn: bool | Callable[[], bool] = True
    is_validation_iterations_enabled_or_fn: bool | Callable[[], bool] = True
    is_test_iterations_enabled_or_fn: bool | Callable[[], bool] = True
    is_save_checkpoint_enabled_or_fn: bool | Callable[[], bool] = True
    log_every_n_train_iterations: int = 50
    save_checkpoint_strategy: SaveStrategy = "sync"
    custom_metadata: Metadata | None = None
    flops_per_token: int | None = None
    """With it, the share of the peak counts a step's real tokens instead of its samples."""
    peak_tflops: float | None = None
    """One device's peak."""
    no_peak_reason: str = "peak_tflops is not set"

    perf_tag = _Read[str | list[str]]()
    global_batch_size = _Read[int]()
    micro_batch_size = _Read[int | None]()
    seq_length = _Read[int | None]()
    flops_per_sample = _Read[int | None]()
    train_iterations_target = _Read[int | None]()
    train_samples_target = _Read[int | None]()
    is_log_throughput_enabled = _Read[bool]()
    is_train_iterations_enabled = _Read[bool]()
    is_validation_iterations_enabled = _Read[bool]()
    is_test_iterations_enabled = _Read[bool]()
    is_save_checkpoint_enabled = _Read[bool]()

    def counted_flops_per_sample(self) -> int | None:
        """None when throughput is off."""
        if not self.is_log_throughput_enabled:
            return None
        flops = self.flops_per_sample
        require_positive("flops_per_sample", flops, " when throughput is on")
        return flops

    def reported(self) -> dict[str, object]:
        """The attributes of `update_training_telemetry_config`."""
        dynamic = [name for name in type(self).model_fields if name.endswith("_or_fn")]
        names = [name.removesuffix("_or_fn") for name in dynamic]
        names += ["log_every_n_train_iterations", "flops_per_token", "peak_tflops"]
        return {name: getattr(self, name) for name in names} | {
            "checkpoint_strategy": self.save_checkpoint_strategy,
            "custom_metadata": labels(self.custom_metadata),
        }

    @model_validator(mode="after")
    def _check(self) -> Self:
        require_positive("global_batch_size", self.global_batch_size)
        require_positive("log_every_n_train_iterations", self.log_every_n_train_iterations)
        self.counted_flops_per_sample()
        for name in ("flops_per_token", "peak_tflops"):
            if getattr(self, name) is not None:
                require_positive(name, getattr(self, name))
        return self


class OneLoggerConfig(_Config):
    application_name: str
    world_size_or_fn: int | Callable[[], int]
    session_tag_or_fn: str | Callable[[], str]
    is_baseline_run_or_fn: bool | Callable[[], bool] = False
    enable_for_current_rank: bool = True
    summary_data_schema_version: str = "1.0.0"
    custom_metadata: Metadata | None = None
    telemetry_config: TrainingTelemetryConfig | None = None
    error_handling_strategy: ErrorHandling = "propagate_exceptions"
    run_name: str | None = None
    """What the exporters call the run; `application_name` when left out."""

    world_size = _Read[int]()
    session_tag = _Read[str]()
    is_baseline_run = _Read[bool]()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.application_name.strip():
            raise TelemetryError("Telemetry's application_name must not be blank.")
        require_positive("world_size", self.world_size)
        return self


def labels(metadata: Metadata | None) -> list[str] | None:
    return [f"{key}:{value}" for key, value in metadata.items()] if metadata else None
