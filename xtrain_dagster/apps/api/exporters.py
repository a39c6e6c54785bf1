"""`logger_config` as the recipe's `telemetry` section. A request chooses no path."""

import json
import os
from pathlib import Path

from pydantic import JsonValue

from xtrain_dagster.apps.api.guards import check_url
from xtrain_dagster.apps.api.settings import ApiSettings
from xtrain_dagster.apps.api.training_request import TrainingRequest
from xtrain_dagster.base.errors import UsageError

LABELS = (
    "log_every_n_train_iterations",
    "custom_metadata",
    "application_name",
    "perf_tag",
    "is_baseline_run",
)
CHOICES = {
    "otlp": ("endpoint",),
    "tensorboard": (),
    "mlflow": ("experiment",),
    "wandb": ("mode", "project", "entity"),
}
MOST_BYTES = 1 << 16
PLACES = ("log_dir", "dir", "tracking_uri")


def choose_exporters(
    config: dict[str, JsonValue], request: TrainingRequest, folder: Path, settings: ApiSettings
) -> None:
    """What an exporter writes to disk goes into `folder`."""
    if len(json.dumps(config)) > MOST_BYTES:
        raise UsageError(f"logger_config: it may hold {MOST_BYTES >> 10} KiB.")
    for name, value in config.items():
        if name in LABELS:
            request.set(f"telemetry.{name}", value, f"logger_config.{name}")
        elif name != "exporters":
            request.ignored[f"logger_config.{name:.100}"] = (
                f"the keys here are exporters, {', '.join(LABELS)}"
            )
    if (given := config.get("exporters")) is None:
        return
    listed = given if isinstance(given, list) else [given]
    if len(listed) > len(CHOICES):
        raise UsageError(f"logger_config.exporters: a job may have {len(CHOICES)} at most.")
    exporters = [
        _exporter(each, f"logger_config.exporters.{at}", request, folder, settings)
        for at, each in enumerate(listed)
    ]
    request.set("telemetry.exporters", exporters, "logger_config.exporters")


def _exporter(
    given: JsonValue, at: str, request: TrainingRequest, folder: Path, settings: ApiSettings
) -> JsonValue:
    fields = given if isinstance(given, dict) else {"kind": given}
    if not isinstance(kind := fields.get("kind"), str) or kind not in CHOICES:
        raise UsageError(f"{at}: expected one of {', '.join(CHOICES)}, or an object of that kind.")
    exporter: dict[str, JsonValue] = {"kind": kind}
    for name, value in fields.items():
        if name in PLACES:
            raise UsageError(f"{at}.{name}: a request cannot choose where telemetry is written.")
        if name in CHOICES[kind]:
            exporter[name] = value
        elif name != "kind":
            request.ignored[f"{at}.{name:.100}"] = f"{kind} has no such setting"
    if (endpoint := exporter.get("endpoint")) is not None:
        if any(n.startswith("OTEL_EXPORTER_OTLP") and n.endswith("HEADERS") for n in os.environ):
            raise UsageError(
                f"{at}.endpoint: this server has credentials for a collector of its own, which "
                "would be sent along. Leave the endpoint out."
            )
        exporter["endpoint"] = str(check_url(str(endpoint), f"{at}.endpoint", settings))
    if exporter.get("mode") == "online":
        check_url(os.getenv("WANDB_BASE_URL") or "https://api.wandb.ai", f"{at}.mode", settings)
    if kind == "tensorboard":
        exporter["log_dir"] = str(folder / "tensorboard")
    elif kind == "wandb":
        exporter["dir"] = str(folder)
    elif kind == "mlflow" and not os.getenv("MLFLOW_TRACKING_URI"):
        exporter["tracking_uri"] = f"sqlite:///{folder / 'mlflow.db'}"
    return exporter
