"""What an asset's page shows about a materialisation."""

from collections.abc import Iterator, Mapping
from typing import Any

import dagster as dg
from pydantic import JsonValue

from xtrain_dagster.base.markdown import escape
from xtrain_dagster.core.stage import Result
from xtrain_dagster.store.entry import PAGE


def metadata_of(result: Result, seconds: float) -> dict[str, Any]:
    metadata: dict[str, Any] = {}
    if result.path and (page := result.path / PAGE).exists():
        metadata["summary"] = dg.MetadataValue.md(page.read_text(encoding="utf-8"))
    if notices := result.output.notices:
        lines = [f"- {escape(notice, limit=1000)}" for notice in notices]
        metadata["notices"] = dg.MetadataValue.md("\n".join(lines))
    metadata.update(_flatten(result.output.metrics, ""))
    metadata.update(status=result.status, step_seconds=round(seconds, 2))
    if result.path:
        metadata["path"] = dg.MetadataValue.path(result.path)
    return metadata


def _flatten(metrics: Mapping[str, JsonValue], prefix: str) -> Iterator[tuple[str, object]]:
    """Dagster plots a number across materialisations only if it has a key of its own."""
    for name, value in metrics.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")
        elif value is not None:
            yield f"{prefix}{name}", value
