"""What an exporter is told and provides, and the journal's lines as dashboards take them."""

import re
from collections.abc import Sequence
from typing import Protocol

from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.base.record import Record
from xtrain_dagster.recipe.telemetry import Exporter
from xtrain_dagster.telemetry.journal import Attributes, Line

_GROUPS = {
    "training_step": "train",
    "training_log": "train",
    "training_metrics_update": "progress",
    "validation_metrics_update": "validation",
    "validation_log": "validation",
    "testing_metrics_update": "test",
    "sync_checkpoint_metrics_update": "checkpoint",
    "save_checkpoint_success": "checkpoint",
    "run_summary": "summary",
}
# JSON has no such numbers, and a diverging loss is the last thing a chart should hide.
_NOT_FINITE = ("nan", "inf", "-inf")


class ExportSettings(Record):
    """It travels on a command line, so it holds no secret."""

    exporter: Exporter
    job: str
    application_name: str
    run_name: str
    session_tag: str
    flush_seconds: float

    @property
    def session_name(self) -> str:
        """The same for all jobs of a run, and safe in a path or a query."""
        name = re.sub(r"[^\w-]+", "_", self.run_name, flags=re.ASCII)[:64]
        return f"{name}-{hash_value(self.session_tag)[:8]}"


class Sink(Protocol):
    def send(self, lines: Sequence[Line]) -> None: ...

    def close(self, succeeded: bool) -> None:
        """`succeeded` is false when the job failed, was stopped or was killed."""


def scalars(line: Line) -> dict[str, float]:
    """By names such as `train/loss`, made of characters that every exporter accepts."""
    if line.kind != "event" or line.name not in _GROUPS:
        return {}
    found: dict[str, float] = {}
    for name, value in line.attributes.items():
        number = float(str(value)) if value in _NOT_FINITE else line.number(name)
        if number is not None and not name.endswith("_timestamp_sec"):
            parts = [re.sub(r"[^\w-]", "_", part, flags=re.ASCII) for part in name.split("/")]
            found["/".join([_GROUPS[line.name], *filter(None, parts)])[:200]] = number
    return found


def settings_in(line: Line) -> Attributes:
    is_settings = line.name in ("one_logger_initialization", "update_training_telemetry_config")
    return line.attributes if is_settings else {}
