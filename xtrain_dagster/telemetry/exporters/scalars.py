"""The journal's lines as the named numbers and settings that dashboards take."""

import re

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
