"""What `init` saw and chose, in a few lines."""

from collections.abc import Iterable

from xtrain_dagster.apps.init.asked_models import Engaged
from xtrain_dagster.apps.init.held_out import TestShare
from xtrain_dagster.apps.init.privacy import Privacy
from xtrain_dagster.apps.init.survey import Survey
from xtrain_dagster.base.numbers import first_few

MOST_NAMES = 12


def summary_of(
    found: Survey,
    training: str,
    test: TestShare,
    teacher: Engaged | None,
    judge: Engaged | None,
    privacy: Privacy,
) -> str:
    roles = {theirs: f"{theirs} (as {ours})" for ours, theirs in found.columns.items()}
    dropped = ", ".join(f"{count:,} {reason}" for reason, count in found.dropped.items())
    facts = {
        "Read": f"{first_few(found.files)}: {', '.join(found.file_types)}".removesuffix(": "),
        "Format": "; ".join(found.formats),
        "Data": _counted(found) + (dropped and f", not counting {dropped}"),
        "Used": _listed(roles.get(name, name) for name in found.used),
        "Left out": _listed(found.left_out) or "nothing",
        "Id": found.id_column or "none" + (found.why_no_id and f": {found.why_no_id}"),
        "Redact": privacy.summary(),
        "Teacher": teacher.summary() if teacher else "",
        "Training": training,
        "Gate": _gate(found, test),
        "Judge": judge.summary() if judge else "",
    }
    return "\n".join(
        f"  {name:9} {' '.join(value.split())}" for name, value in facts.items() if value
    )


def findings_of(
    found: Survey, test: TestShare, teacher: Engaged | None, judge: Engaged | None
) -> dict[str, object]:
    """For `--json`."""
    return {
        "rows": found.total,
        "kind": found.kind,
        "columns": found.columns,
        "files": found.files,
        "file_types": found.file_types,
        "formats": found.formats,
        "used": found.used,
        "left_out": found.left_out,
        "id_column": found.id_column,
        "dropped": found.dropped,
        "generate": found.generate,
        "waiting": found.total_waiting,
        "teacher": teacher and teacher.as_json(),
        "judge": judge and judge.as_json(),
        "test_rows": test.rows,
        "metric": test.metric,
        "agreement": test.by_teacher,
    }


def _gate(found: Survey, test: TestShare) -> str:
    metric, rows = test.metric, "the rows"
    if test.by_teacher:
        metric = f"agreement with the teacher, by {metric},"
    elif found.generate:
        rows = "the rows that people answered"
    return f"{metric} on {100 * test.share:g}% of {rows}, about {test.rows:,} today"


def _counted(found: Survey) -> str:
    if not found.generate:
        return f"{found.total:,} {found.kind} rows"
    what = "passages" if found.generate == "questions" else "prompts without answers"
    answered = f" and {found.total:,} answered rows" if found.total else ""
    return f"{found.total_waiting:,} {what}{answered}"


def _listed(names: Iterable[str]) -> str:
    every = list(names)
    more = f" and {len(every) - MOST_NAMES} more" if len(every) > MOST_NAMES else ""
    return ", ".join(every[:MOST_NAMES]) + more
