"""A study's tables. Each `report_` function gives the facts that `--json` prints."""

from collections.abc import Sequence
from typing import Any

from xtrain_dagster.base.numbers import loss_text, seconds_text
from xtrain_dagster.cli.output import print_table
from xtrain_dagster.stages.scaling.ledger import StudyRecord
from xtrain_dagster.stages.scaling.status import Failed, Submission, Timeout
from xtrain_dagster.stages.scaling.study import Planned


def report_layout(plan: Sequence[Planned], as_json: bool) -> dict[str, Any]:
    if not as_json:
        header = ["experiment", "FLOPs", "width", "layers", "parameters", "tokens"]
        print_table(header, map(_planned_row, plan))
    return {"layout": [{**each.config.derived(), **each.model_dump()} for each in plan]}


def report_study(name: str, record: StudyRecord, as_json: bool) -> dict[str, Any]:
    if not as_json:
        print_study(name, record, record.experiments)
    experiments = [e.model_dump(mode="json", exclude={"corpus", "key"}) for e in record.experiments]
    return {"study": name, "budget_summary": record.budget.model_dump(), "experiments": experiments}


def print_study(name: str, record: StudyRecord, shown: Sequence[Submission]) -> None:
    header = ["experiment", "FLOPs", "parameters", "tokens", "status", "last loss", "seconds"]
    print_table(header, map(_row, shown))
    budget = record.budget
    used, left, total = budget.used_seconds, budget.remaining_seconds, budget.total_budget_seconds
    print(f"Study {name} has used or reserved {used:,.1f} s of {total:,g}; {left:,.1f} s are left.")


def _planned_row(planned: Planned) -> list[object]:
    config = planned.config
    return [
        config.unique_id,
        f"{planned.compute_budget:.3g}",
        config.architecture_config.hidden_size,
        config.architecture_config.num_hidden_layers,
        f"{config.parameters:,}",
        f"{config.total_train_tokens:,}",
    ]


def _row(submission: Submission) -> list[str]:
    config, status = submission.training_config, submission.status
    losses, state = getattr(status, "val_losses", ()), str(status.status_type)
    if isinstance(status, Failed) and isinstance(status.reason, Timeout):
        losses, state = status.reason.partial_val_losses, "timed out"
    return [
        submission.unique_id,
        f"{submission.compute_budget:.3g}",
        f"{config.parameters:,}",
        f"{config.total_train_tokens:,}",
        "reused" if submission.reused else state,
        loss_text(losses[-1]) if losses else "",
        seconds_text(submission.charged_seconds),
    ]
