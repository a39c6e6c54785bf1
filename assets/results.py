"""What an asset's page shows: a materialisation's metadata, and its checks' results."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import dagster as dg
from pydantic import JsonValue

from xtrain_dagster.base.markdown import code_block, escape
from xtrain_dagster.core.stage import Result
from xtrain_dagster.releases.decision import Decision
from xtrain_dagster.releases.verdict import Verdict
from xtrain_dagster.stages.data.quarantine.wording import QuarantinedFile
from xtrain_dagster.stages.data_check.stages import CheckMetrics
from xtrain_dagster.store.entry import PAGE, Entry

CHECK = "no_regression"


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


def gate_result(verdict: Verdict | None, decision: Decision) -> dg.AssetCheckResult:
    name = verdict.verdict if verdict else "skipped"
    description = "\n".join([*(verdict.against_live if verdict else ()), f"Verdict: {name}"])
    if decision.objection:
        description = decision.objection.text
    elif name == "fail" and decision.override_reason:
        description = f"Refused, and overridden: {decision.override_reason}"
    return dg.AssetCheckResult(
        check_name=CHECK,
        passed=decision.allowed and name in ("pass", "skipped"),
        # A warning shows in the UI and blocks nothing.
        severity=dg.AssetCheckSeverity("WARN" if decision.allowed else "ERROR"),
        description=code_block(description),
        metadata={"verdict": name},
    )


def data_check_result(
    check: Entry, decision: Decision, quarantined: Sequence[QuarantinedFile]
) -> dg.AssetCheckResult:
    findings = CheckMetrics.of(check).findings
    found = "Its findings were accepted." if findings else "Nothing looks wrong."
    if quarantined:
        lines = [*(each.sentence() for each in quarantined), f"As for the rest: {found}"]
        found = code_block("\n".join(lines))
    return dg.AssetCheckResult(
        check_name=check.manifest.kind,
        passed=decision.allowed,
        description=code_block(decision.objection.text) if decision.objection else found,
        metadata={"summary": dg.MetadataValue.md((check.path / PAGE).read_text("utf-8"))},
    )
