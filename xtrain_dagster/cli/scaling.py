"""`xtrain scaling`."""

import math
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from xtrain_dagster.base.errors import UsageError, XtrainError
from xtrain_dagster.cli.options import Json
from xtrain_dagster.cli.output import plain, print_json, print_table, say

if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence

app = typer.Typer(
    help="Train small models from scratch, and predict a large one from them.",
    rich_markup_mode=None,
)

Config = Annotated[Path, typer.Argument(metavar="CONFIG", help="An experiment, in JSON or YAML.")]
STUDY_HELP = "A study's file, or the name of one that has run."
StudyArgument = Annotated[str, typer.Argument(metavar="STUDY", help=STUDY_HELP)]
Data = Annotated[
    str | None, typer.Option(metavar="PATH", help="The text: a file, a folder, a glob or a URL.")
]
Tokenizer = Annotated[
    str | None,
    typer.Option(help="A tokenizer.json, a folder or a Hub id. By default one is trained."),
]
Budget = Annotated[
    float | None, typer.Option(min=0, metavar="SECONDS", help="The study's whole budget.")
]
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


@app.command()
def check(config: Config, as_json: Json = False) -> None:
    """Validate an experiment, and print its id and what follows from it.

    Example: xtrain scaling check experiment.json
    """
    from xtrain_dagster.stages.scaling.catalog import load_experiment

    experiment, warnings = load_experiment(config)
    facts = experiment.derived()
    _warn(warnings)
    if as_json:
        print_json({"ok": True, **facts, "warnings": warnings, "config": experiment.model_dump()})
        return
    shown = [(k, v if isinstance(v, str) else f"{v:,}") for k, v in facts.items()]
    print_table(["figure", "value"], shown)


@app.command()
def run(
    config: Config,
    data: Data = None,
    study: Annotated[
        str | None, typer.Option(help=f"{STUDY_HELP} By default, one named after --data.")
    ] = None,
    tokenizer: Tokenizer = None,
    budget: Budget = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue it if interrupted.")] = False,
    as_json: Json = False,
) -> None:
    """Submit one experiment to a study, and train it.

    Exit codes: 0 completed; 1 failed or timed out; 2 refused, at no cost.

    Example: xtrain scaling run experiment.json --data corpus/
    """
    from xtrain_dagster.base.home import Home
    from xtrain_dagster.cli.run import watching
    from xtrain_dagster.launching.scaling import open_study
    from xtrain_dagster.stages.scaling.catalog import find_study, load_experiment

    experiment, warnings = load_experiment(config)
    _warn(warnings)
    source = find_study(Home.from_environment(), study, data, tokenizer, budget)
    errors, path = [], None
    with watching() as display, open_study(source, display) as runs:
        runs.submit(experiment, resume=resume)
        try:
            path = runs.train(experiment.unique_id).path
        except XtrainError as error:
            errors.append(error)
    book = runs.ledger.read()
    submission = book.find(experiment.unique_id)
    assert submission is not None, "it has just been submitted"
    _warn(runs.notices)
    if not as_json:
        from xtrain_dagster.cli.scaling_report import print_book

        print_book(source.name, book, [submission])
        print(plain(f"The model is in {path / 'model'}\n") if path else "", end="")
    facts = {
        "study": source.name,
        **submission.model_dump(mode="json", exclude={"corpus", "key"}),
        "path": path and str(path),
        "budget_summary": book.budget.model_dump(),
        "warnings": [*warnings, *runs.notices],
    }
    _finish(facts, errors, as_json)


@app.command()
def study(
    study: StudyArgument,
    data: Data = None,
    tokenizer: Tokenizer = None,
    budget: Budget = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list the layout.")] = False,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Lay experiments out along IsoFLOP curves, run those that have not run, and fit them.

    Example: xtrain scaling study novels.yaml --data corpus/
    """
    from xtrain_dagster.base.home import Home
    from xtrain_dagster.cli import scaling_report
    from xtrain_dagster.cli.run import watching
    from xtrain_dagster.launching.scaling import open_study
    from xtrain_dagster.stages.scaling.catalog import find_study
    from xtrain_dagster.stages.scaling.config import RESAMPLES
    from xtrain_dagster.stages.scaling.target import aim, pattern_of

    source = find_study(Home.from_environment(), study, data, tokenizer, budget)
    file = source.load()
    _warn(file.warnings)
    if dry_run:
        layout = scaling_report.report_layout(file.study.lay_out(), as_json)
        return _finish({"study": file.name, **layout, "warnings": file.warnings}, [], as_json)
    fitted = target = None
    with watching() as display, open_study(source, display) as runs:
        errors, book = runs.run_study(), runs.ledger.read()
        if not book.experiments and not errors:
            raise UsageError(f"{study}: there is nothing to run. Set compute_budgets.")
        try:
            fitted = runs.fit(RESAMPLES)
            if flops := file.study.target_flops:
                target = aim(fitted, flops, "parametric", pattern_of(book, file.study))
        except UsageError as error:
            if file.study.compute_budgets:
                errors.append(error)
            else:
                runs.notices[str(error)] = None
    _warn(runs.notices)
    facts = scaling_report.report_book(file.name, book, as_json)
    found = scaling_report.report_fit(fitted, target, out, file.name, as_json) if fitted else {}
    warnings = [*file.warnings, *runs.notices, *found.get("warnings", ())]
    return _finish({**facts, **found, "warnings": warnings}, errors, as_json)


@app.command()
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
    from xtrain_dagster.base.home import Home
    from xtrain_dagster.cli.scaling_report import report_fit
    from xtrain_dagster.stages.scaling.catalog import is_study, remembered, study_name
    from xtrain_dagster.stages.scaling.config import RESAMPLES
    from xtrain_dagster.stages.scaling.fit import AS_GIVEN, fit_points
    from xtrain_dagster.stages.scaling.runs import read_points
    from xtrain_dagster.stages.scaling.target import Pattern, aim, pattern_of

    flops, pace = _target(target_flops, hours, utilization)
    path, count = Path(runs).expanduser(), RESAMPLES if resamples is None else resamples
    if not is_study(home := Home.from_environment(), path):
        points, warnings = read_points(path)
        fitted, pattern, name = fit_points(points, AS_GIVEN, count, warnings), Pattern(), path.stem
    else:
        from xtrain_dagster.launching.scaling import open_study

        source = remembered(home, name := study_name(runs))
        with open_study(source) as opened:
            fitted = opened.fit(count)
        settings = source.load().study if source.file and source.file.exists() else None
        pattern = pattern_of(opened.ledger.read(), settings)
        flops = flops or (settings.target_flops if settings else None)
    target = aim(fitted, flops, method, pattern.at(pace)) if flops else None
    _finish(report_fit(fitted, target, out, name, as_json), [], as_json)


@app.command()
def status(study: StudyArgument, as_json: Json = False) -> None:
    """List a study's experiments, and what is left of its budget.

    Example: xtrain scaling status novels
    """
    from xtrain_dagster.base.home import Home
    from xtrain_dagster.cli.scaling_report import report_book
    from xtrain_dagster.stages.scaling.catalog import remembered, study_name
    from xtrain_dagster.stages.scaling.dispatch import as_it_stands
    from xtrain_dagster.stages.scaling.ledger import Ledger

    home = Home.from_environment()
    name = remembered(home, study_name(study)).name
    _finish(report_book(name, as_it_stands(Ledger(home, name)), as_json), [], as_json)


def _target(
    flops: float | None, hours: float | None, utilization: float | None
) -> tuple[float | None, float | None]:
    """The FLOPs to plan for and, if they were given as hours, the FLOPs of each second."""
    from xtrain_dagster.stages.scaling.target import UTILIZATION, mi300x_flops_per_second

    limits = {"--target-flops": 1e40, "--mi300x-hours": 1e20, "--utilization": 1}
    for (option, most), value in zip(limits.items(), (flops, hours, utilization), strict=True):
        if value is not None and (math.isnan(value) or not 0 < value <= most):
            raise UsageError(f"{option} should be above 0 and at most {most:g}, not {value:g}.")
    if flops and hours:
        raise UsageError("Give --target-flops or --mi300x-hours, not both.")
    if not hours:
        if utilization:
            raise UsageError("--utilization applies only with --mi300x-hours.")
        return flops, None
    pace = mi300x_flops_per_second(utilization or UTILIZATION)
    return hours * 3600 * pace, pace


def _warn(warnings: "Iterable[str]") -> None:
    for warning in warnings:
        say(f"warning: {warning}")


def _finish(facts: dict[str, object], errors: "Sequence[XtrainError]", as_json: bool) -> None:
    code, text = errors[0].exit_code if errors else 0, "\n".join(map(str, errors))
    if as_json:
        print_json({"ok": not errors, "exit_code": code, "error": text or None, **facts})
    if errors:
        sys.stdout.flush()
        say(f"error: {text}")
    raise typer.Exit(code)
