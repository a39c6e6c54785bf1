"""What `xtrain scaling` shows. Each `report_` function gives the facts that `--json` prints."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from xtrain_dagster.cli.output import plain, print_table, say
from xtrain_dagster.stages.scaling.ledger import Book
from xtrain_dagster.stages.scaling.status import Failed, Submission, Timeout
from xtrain_dagster.stages.scaling.study import Planned

if TYPE_CHECKING:
    from xtrain_dagster.stages.scaling.bootstrap import Interval
    from xtrain_dagster.stages.scaling.fit import Fit
    from xtrain_dagster.stages.scaling.target import Target


def report_layout(plan: Sequence[Planned], as_json: bool) -> dict[str, Any]:
    if not as_json:
        rows = [
            (
                config.unique_id,
                f"{each.compute_budget:.3g}",
                config.architecture_config.hidden_size,
                config.architecture_config.num_hidden_layers,
                f"{config.parameters:,}",
                f"{config.total_train_tokens:,}",
            )
            for each in plan
            for config in [each.config]
        ]
        print_table(["experiment", "FLOPs", "width", "layers", "parameters", "tokens"], rows)
    return {"layout": [{**each.config.derived(), **each.model_dump()} for each in plan]}


def report_book(name: str, book: Book, as_json: bool) -> dict[str, Any]:
    if not as_json:
        print_book(name, book, book.experiments)
    experiments = [e.model_dump(mode="json", exclude={"corpus", "key"}) for e in book.experiments]
    return {"study": name, "budget_summary": book.budget.model_dump(), "experiments": experiments}


def print_book(name: str, book: Book, shown: Sequence[Submission]) -> None:
    header = ["experiment", "FLOPs", "parameters", "tokens", "status", "last loss", "seconds"]
    print_table(header, map(_row, shown))
    used, left, total = (seconds for _, seconds in book.budget)
    print(f"Study {name} has used or reserved {used:,.1f} s of {total:,g}; {left:,.1f} s are left.")


def report_fit(
    fit: "Fit", target: "Target | None", out: Path | None, name: str, as_json: bool
) -> dict[str, Any]:
    from xtrain_dagster.stages.scaling.export import export_fit, facts_of

    files = export_fit(fit, target, out or Path("out", f"{name}-fit"))
    facts = facts_of(fit, target)
    for warning in facts["warnings"]:
        say(f"warning: {warning}")
    if not as_json:
        _print_laws(fit)
        if target:
            _print_target(target)
        print(plain(f"\nWrote {', '.join(map(str, files.values()))}"))
    return {**facts, "files": {kind: str(path) for kind, path in files.items()}}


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
        f"{losses[-1]:.4f}" if losses else "",
        f"{submission.charged_seconds:,.1f}",
    ]


def _print_laws(fit: "Fit") -> None:
    laws = {"parametric": (fit.parametric, ("E", "A", "B", "alpha", "beta"))}
    rows = [
        (method, name, f"{getattr(law, name):.6g}", _span(law.intervals[name]))
        for method, (law, names) in [
            *((method, (law, "ak")) for method, law in fit.isoflop or () if law),
            *laws.items(),
        ]
        for name in names
    ]
    print(f"\n{len(fit.runs)} runs. N counts {fit.parameter_count}.")
    print("IsoFLOP: N = k·C^a. Parametric: loss = E + A/N^alpha + B/D^beta.")
    print_table(["fit", "", "value", "95% interval"], rows)
    print(f"The parametric law is within {fit.parametric.largest_error:.1%} of every run's loss.")


def _print_target(target: "Target") -> None:
    rows = [
        (
            method,
            f"{each.parameters:.4g} ({_span(each.intervals['parameters'])})",
            f"{each.tokens:.4g}",
            f"{each.predicted_loss:.4f} ({_span(each.intervals['predicted_loss'])})",
        )
        for method, each in target.estimates.items()
    ]
    print(f"\nFor {target.flops:.4g} FLOPs:")
    print_table(["sized by", "parameters", "tokens", "predicted loss"], rows)
    if ready := target.ready:
        print(
            f"The ready config, sized by {target.method}, has {ready.parameters:,} parameters and "
            f"{ready.tokens:,} tokens. Its predicted loss is {ready.predicted_loss:.4f} "
            f"({_span(ready.interval)})."
        )


def _span(interval: "Interval | None") -> str:
    return f"{interval[0]:.4g} to {interval[1]:.4g}" if interval else "no interval"
