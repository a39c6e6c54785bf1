"""`xtrain scaling fit`, and how a fit is shown."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.home import Home
from xtrain_dagster.base.numbers import loss_text
from xtrain_dagster.cli.options import Json
from xtrain_dagster.cli.output import finish, print_lines, print_table, say_each

if TYPE_CHECKING:
    from xtrain_dagster.stages.scaling.bootstrap import Interval
    from xtrain_dagster.stages.scaling.fit import Fit
    from xtrain_dagster.stages.scaling.target import Target

Out = Annotated[
    Path | None,
    typer.Option(metavar="FOLDER", help="For the fit, its plot and the config: out/<name>-fit."),
]
TargetFlops = Annotated[
    float | None, typer.Option(metavar="FLOPS", help="Plan a run of this much.")
]
Hours = Annotated[
    float | None, typer.Option("--mi300x-hours", help="Plan a run of this long on one MI300X.")
]
Utilization = Annotated[
    float | None, typer.Option(help="The share of the MI300X's peak that its hours give: 0.35.")
]
Method = Annotated[
    Literal["parametric", "parabola", "min_point"],
    typer.Option(help="The fit that chooses the planned run's size."),
]
Resamples = Annotated[
    int | None, typer.Option(min=0, max=100_000, help="Refits for the intervals: 200.")
]


def fit(
    runs: Annotated[
        str,
        typer.Argument(
            metavar="RUNS",
            help="A study, or a JSON or CSV of parameters, compute_budget and final_loss.",
        ),
    ],
    target_flops: TargetFlops = None,
    hours: Hours = None,
    utilization: Utilization = None,
    method: Method = "parametric",
    resamples: Resamples = None,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Fit scaling laws to runs, and plan the run that a budget allows.

    Example: xtrain scaling fit runs.csv --mi300x-hours 48
    """
    from xtrain_dagster.stages.scaling.catalog import is_study, remembered, study_name
    from xtrain_dagster.stages.scaling.config import RESAMPLES
    from xtrain_dagster.stages.scaling.fit import AS_GIVEN, fit_points
    from xtrain_dagster.stages.scaling.runs import read_points
    from xtrain_dagster.stages.scaling.target import ConfigTemplate, plan_target, template_of

    flops, pace = _target(target_flops, hours, utilization)
    path, count = Path(runs).expanduser(), RESAMPLES if resamples is None else resamples
    if not is_study(home := Home.from_environment(), path):
        points, warnings = read_points(path)
        fitted, template, name = (
            fit_points(points, AS_GIVEN, count, warnings),
            ConfigTemplate(),
            path.stem,
        )
    else:
        from xtrain_dagster.launching.scaling import open_study

        source = remembered(home, name := study_name(runs))
        with open_study(source) as opened:
            fitted = opened.fit(count)
        settings = source.load().study if source.file and source.file.exists() else None
        template = template_of(opened.ledger.read(), settings)
        flops = flops or (settings.target_flops if settings else None)
    if pace:
        template = replace(template, flops_per_second=pace)
    target = plan_target(fitted, flops, method, template) if flops else None
    finish(report_fit(fitted, target, out, name, as_json), [], as_json)


def _target(
    flops: float | None, hours: float | None, utilization: float | None
) -> tuple[float | None, float | None]:
    """The FLOPs to plan for and, if they were given as hours, the FLOPs of each second."""
    from xtrain_dagster.stages.scaling.target import UTILIZATION, mi300x_flops_per_second

    limits = {"--target-flops": 1e40, "--mi300x-hours": 1e20, "--utilization": 1}
    for (option, most), value in zip(limits.items(), (flops, hours, utilization), strict=True):
        if value is not None and not 0 < value <= most:
            raise UsageError(f"{option} should be above 0 and at most {most:g}, not {value:g}.")
    if flops and hours:
        raise UsageError("Give --target-flops or --mi300x-hours, not both.")
    if not hours:
        if utilization:
            raise UsageError("--utilization applies only with --mi300x-hours.")
        return flops, None
    pace = mi300x_flops_per_second(utilization or UTILIZATION)
    return hours * 3600 * pace, pace


def report_fit(
    fit: "Fit", target: "Target | None", out: Path | None, name: str, as_json: bool
) -> dict[str, Any]:
    from xtrain_dagster.stages.scaling.export import export_fit, facts_of

    files = export_fit(fit, target, out or Path("out", f"{name}-fit"))
    facts = facts_of(fit, target)
    say_each("warning", facts["warnings"])
    if not as_json:
        _print_laws(fit)
        if target:
            _print_target(target)
        print_lines(f"\nWrote {', '.join(map(str, files.values()))}")
    return {**facts, "files": {kind: str(path) for kind, path in files.items()}}


def _print_laws(fit: "Fit") -> None:
    laws = [(method, law) for method, law in fit.isoflop or () if law]
    rows = [
        (method, name, f"{getattr(law, name):.6g}", _span(interval))
        for method, law in [*laws, ("parametric", fit.parametric)]
        for name, interval in law.intervals.items()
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
            f"{loss_text(each.predicted_loss)} ({_span(each.intervals['predicted_loss'])})",
        )
        for method, each in target.estimates.items()
    ]
    print(f"\nFor {target.flops:.4g} FLOPs:")
    print_table(["sized by", "parameters", "tokens", "predicted loss"], rows)
    if ready := target.ready:
        print(
            f"The ready config, sized by {target.method}, has {ready.parameters:,} parameters and "
            f"{ready.tokens:,} tokens. Its predicted loss is {loss_text(ready.predicted_loss)} "
            f"({_span(ready.interval)})."
        )


def _span(interval: "Interval | None") -> str:
    return f"{interval[0]:.4g} to {interval[1]:.4g}" if interval else "no interval"
