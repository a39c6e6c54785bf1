"""The results of the blocking asset checks."""

import dagster as dg

from xtrain_dagster.base.markdown import code_block
from xtrain_dagster.releases.decision import Decision
from xtrain_dagster.releases.verdict import Verdict
from xtrain_dagster.stages.data_check.stages import CheckMetrics
from xtrain_dagster.store.entry import PAGE, Entry

CHECK = "no_regression"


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


def data_check_result(check: Entry, decision: Decision) -> dg.AssetCheckResult:
    findings = CheckMetrics.of(check).findings
    found = "Its findings were accepted." if findings else "Nothing looks wrong."
    return dg.AssetCheckResult(
        check_name=check.manifest.kind,
        passed=decision.allowed,
        description=code_block(decision.objection.text) if decision.objection else found,
        metadata={"summary": dg.MetadataValue.md((check.path / PAGE).read_text("utf-8"))},
    )
