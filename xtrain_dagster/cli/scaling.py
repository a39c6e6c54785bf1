"""`xtrain scaling`."""

from pathlib import Path
from typing import Annotated

import typer

from xtrain_dagster.base.errors import UsageError, XtrainError
from xtrain_dagster.base.home import Home
from xtrain_dagster.cli.options import Json
from xtrain_dagster.cli.output import finish, print_json, print_lines, print_table, say_each
from xtrain_dagster.cli.scaling_fit import Out, fit, report_fit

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


@app.command()
def check(config: Config, as_json: Json = False) -> None:
    """Validate an experiment, and print its id and what follows from it.

    Example: xtrain scaling check experiment.json
    """
    from xtrain_dagster.stages.scaling.catalog import load_experiment

    experiment, warnings = load_experiment(config)
    facts = experiment.derived()
    say_each("warning", warnings)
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
    from xtrain_dagster.cli.progress import watching
    from xtrain_dagster.cli.scaling_report import print_study
    from xtrain_dagster.launching.scaling import open_study
    from xtrain_dagster.stages.scaling.catalog import find_study, load_experiment

    experiment, warnings = load_experiment(config)
    say_each("warning", warnings)
    source = find_study(Home.from_environment(), study, data, tokenizer, budget)
    errors, path = [], None
    with watching() as display, open_study(source, display) as runs:
        runs.submit(experiment, resume=resume)
        try:
            path = runs.train(experiment.unique_id).path
        except XtrainError as error:
            errors.append(error)
    record = runs.ledger.read()
    submission = record.find(experiment.unique_id)
    assert submission is not None, "it has just been submitted"
    say_each("warning", runs.notices)
    if not as_json:
        print_study(source.name, record, [submission])
        if path:
            print_lines(f"The model is in {path / 'model'}")
    facts = {
        "study": source.name,
        **submission.model_dump(mode="json", exclude={"corpus", "key"}),
        "path": path and str(path),
        "budget_summary": record.budget.model_dump(),
        "warnings": [*warnings, *runs.notices],
    }
    finish(facts, errors, as_json)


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
    from xtrain_dagster.cli.progress import watching
    from xtrain_dagster.cli.scaling_report import report_layout, report_study
    from xtrain_dagster.launching.scaling import open_study
    from xtrain_dagster.stages.scaling.catalog import find_study
    from xtrain_dagster.stages.scaling.config import RESAMPLES
    from xtrain_dagster.stages.scaling.target import plan_target, template_of

    source = find_study(Home.from_environment(), study, data, tokenizer, budget)
    file = source.load()
    say_each("warning", file.warnings)
    if dry_run:
        layout = report_layout(file.study.lay_out(), as_json)
        return finish({"study": file.name, **layout, "warnings": file.warnings}, [], as_json)
    fitted = target = None
    with watching() as display, open_study(source, display) as runs:
        errors, record = runs.run_study(), runs.ledger.read()
        if not record.experiments and not errors:
            raise UsageError(f"{study}: there is nothing to run. Set compute_budgets.")
        try:
            fitted = runs.fit(RESAMPLES)
            if flops := file.study.target_flops:
                target = plan_target(fitted, flops, "parametric", template_of(record, file.study))
        except UsageError as error:
            if file.study.compute_budgets:
                errors.append(error)
            else:
                runs.notices[str(error)] = None
    say_each("warning", runs.notices)
    facts = report_study(file.name, record, as_json)
    found = report_fit(fitted, target, out, file.name, as_json) if fitted else {}
    warnings = [*file.warnings, *runs.notices, *found.get("warnings", ())]
    return finish({**facts, **found, "warnings": warnings}, errors, as_json)


app.command()(fit)


@app.command()
def status(study: StudyArgument, as_json: Json = False) -> None:
    """List a study's experiments, and what is left of its budget.

    Example: xtrain scaling status novels
    """
    from xtrain_dagster.cli.scaling_report import report_study
    from xtrain_dagster.stages.scaling.catalog import remembered, study_name
    from xtrain_dagster.stages.scaling.dispatch import current_record
    from xtrain_dagster.stages.scaling.ledger import Ledger

    home = Home.from_environment()
    name = remembered(home, study_name(study)).name
    finish(report_study(name, current_record(Ledger(home, name)), as_json), [], as_json)
