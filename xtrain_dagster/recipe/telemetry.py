"""The recipe's `telemetry` section. The settings carry nv-one-logger's names."""

from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, field_validator

from xtrain_dagster.recipe.section import Section

Scalar = bool | int | float | str
Metadata = dict[str, Scalar | list[Scalar]]
SaveStrategy = Literal["sync", "async"]
ErrorHandling = Literal["propagate_exceptions", "disable_quietly_and_report_metric_error"]


def _without_secrets(address: str) -> str:
    # The recipe is copied into the store and the receipt.
    parts = urlsplit(address)
    if "@" in parts.netloc or parts.query:
        raise ValueError(
            "an address in a recipe may hold no user, password or query. "
            "Leave the field out and give the address in the environment"
        )
    return address


def _http(address: str) -> str:
    parts = urlsplit(address)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("should be an address such as http://localhost:4318")
    return address


Address = Annotated[str, Field(min_length=1), AfterValidator(_without_secrets)]
Name = Annotated[str, Field(pattern=r"\S")]


class Otlp(Section):
    kind: Literal["otlp"] = "otlp"
    """Spans and metrics to an OpenTelemetry collector, over HTTP."""
    endpoint: Annotated[Address, AfterValidator(_http)] | None = None
    """The collector's base address. Without it, `OTEL_EXPORTER_OTLP_ENDPOINT` must be set."""


class TensorBoard(Section):
    kind: Literal["tensorboard"] = "tensorboard"
    """Scalars to TensorBoard event files. Needs the `tensorboard` extra."""
    log_dir: Path = Path("out/tensorboard")
    """Gets one folder for each training run, relative to the working directory."""


class Mlflow(Section):
    kind: Literal["mlflow"] = "mlflow"
    """Metrics and settings to an MLflow run. Needs the `mlflow` extra."""
    tracking_uri: Address | None = None
    """The server or database. Without it, `MLFLOW_TRACKING_URI`, or else `out/mlflow.db`."""
    experiment: Name | None = None
    """The experiment's name; `meta.project` when left out."""


class Wandb(Section):
    kind: Literal["wandb"] = "wandb"
    """Metrics and settings to a Weights & Biases run. Needs the `wandb` extra."""
    mode: Literal["offline", "online"] = "offline"
    """`offline` writes files for `wandb sync`; `online` sends them and needs `WANDB_API_KEY`."""
    project: Name | None = None
    """The project's name; `meta.project` when left out."""
    entity: Name | None = None
    """The team or user that owns the project."""
    dir: Path = Path("out")
    """Gets the `wandb` folder, relative to the working directory."""


Exporter = Annotated[Otlp | TensorBoard | Mlflow | Wandb, Field(discriminator="kind")]


class Telemetry(Section):
    exporters: tuple[Exporter, ...] = ()
    """Where telemetry goes besides its JSONL file: `otlp`, `tensorboard`, `mlflow`, `wandb`."""
    flush_seconds: float = Field(default=30, ge=0, le=3600)
    """How long the exporters get to finish once training has ended."""
    log_every_n_train_iterations: int = Field(default=50, gt=0)
    """Steps between two `training_metrics_update` events."""
    save_checkpoint_strategy: SaveStrategy = "sync"
    """`async` writes the resumable state in the background while training goes on."""
    is_train_iterations_enabled: bool = True
    """Report training steps."""
    is_validation_iterations_enabled: bool = True
    """Report validation."""
    is_test_iterations_enabled: bool = True
    """Report test loops. The built-in trainer runs none."""
    is_save_checkpoint_enabled: bool = True
    """Report saves. The state is saved either way."""
    is_log_throughput_enabled: bool = True
    """Report FLOPs, and the share of the device's peak."""
    peak_tflops: float | None = Field(default=None, gt=0)
    """One device's peak TFLOP/s, for a device or type whose peak xtrain does not know."""
    perf_tag: Name | tuple[Name, ...] | None = None
    """Groups runs whose speed ought to match; made from the model, settings and device."""
    session_tag: Name | None = None
    """Groups the jobs of one training run; new at a fresh start and kept on resuming."""
    application_name: Name | None = None
    """The service's name in traces; `meta.project` when left out."""
    is_baseline_run: bool = False
    """Marks the run as the one to compare others' speed with."""
    custom_metadata: Metadata = {}
    """Labels of your own, each a value or a list of values."""
    global_batch_size: int | None = Field(default=None, gt=0)
    """Samples in a step over all devices, to report in place of the run's own figure."""
    micro_batch_size: int | None = Field(default=None, gt=0)
    """Samples in one forward pass, to report in place of the run's own figure."""
    seq_length: int | None = Field(default=None, gt=0)
    """Tokens in a sample, to report in place of the run's own figure."""
    flops_per_sample: int | None = Field(default=None, gt=0)
    """FLOPs to train on one sample, in place of the count from the model's shape."""
    train_iterations_target: int | None = Field(default=None, gt=0)
    """Planned steps, to report in place of the run's own figure."""
    train_samples_target: int | None = Field(default=None, gt=0)
    """Planned samples, to report in place of the run's own figure."""
    world_size: int | None = Field(default=None, gt=0)
    """Devices that share the work, to report in place of the run's own figure."""
    enable_for_current_rank: bool = True
    """False leaves the JSONL file empty and starts no exporter."""
    summary_data_schema_version: Name = "1.0.0"
    """A version label for whatever reads the telemetry."""
    error_handling_strategy: ErrorHandling = "disable_quietly_and_report_metric_error"
    """Whether a fault in telemetry itself stops training, or only telemetry."""

    @field_validator("exporters", mode="before")
    @classmethod
    def _a_name_stands_for_its_defaults(cls, exporters: object) -> object:
        if isinstance(exporters, str | dict):
            exporters = [exporters]
        if not isinstance(exporters, list | tuple):
            return exporters
        return [{"kind": each} if isinstance(each, str) else each for each in exporters]

    @field_validator("custom_metadata", mode="before")
    @classmethod
    def _metadata_is_flat(cls, metadata: object) -> object:
        if not isinstance(metadata, dict):
            return metadata
        for key, value in metadata.items():
            values = value if isinstance(value, list) else [value]
            if not all(isinstance(each, Scalar) for each in values):
                raise ValueError(
                    f"{key} should be text, a number, true, false or a list of those. "
                    "Put quotes around it to make it text"
                )
        return metadata
