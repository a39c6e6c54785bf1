"""`xtrain run` and `xtrain promote`."""

import gc
import sys
from typing import Annotated, Any

import typer

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.cli.options import AllowCode, Force, Json, RecipeArgument, Set, To, stage_names
from xtrain_dagster.cli.output import print_json, say

Only = Annotated[
    list[str] | None,
    typer.Option(
        metavar="STAGE",
        help="Run this stage alone. Its inputs must be built already.",
        autocompletion=stage_names,
    ),
]
Send = Annotated[bool, typer.Option("--send", help="Contact the recipe's remote destinations.")]

AcceptData = Annotated[
    bool,
    typer.Option(
        "--accept-data",
        help="Accept for good the data that the run stops at, or else what is set aside.",
    ),
]
AcceptTest = Annotated[
    str | None,
    typer.Option(metavar="REASON", help="Judge by today's test, and let earlier ones go."),
]


def run(
    recipe: RecipeArgument,
    to: To = None,
    only: Only = None,
    assignments: Set = None,
    force: Force = None,
    send: Send = False,
    allow_code_execution: AllowCode = False,
    accept_data: AcceptData = False,
    accept_test: AcceptTest = None,
    as_json: Json = False,
) -> None:
    """Build what has changed, and publish a local release if the gate passes it.

    Exit codes: 0 done; 1 a stage failed; 2 bad recipe, data or usage; 3 data or model refused.

    Example: xtrain run demo --set train.optimizer.lr=0.0005
    """
    _launch(
        recipe,
        assignments,
        as_json,
        to=to,
        only=only or [],
        force=force or [],
        send=send,
        accept_data=accept_data,
        accept_test=accept_test,
        allow_code_execution=allow_code_execution,
    )


def promote(
    recipe: RecipeArgument,
    reason: Annotated[str, typer.Option(help="Why. The receipt records it.")],
    assignments: Set = None,
    send: Send = False,
    allow_code_execution: AllowCode = False,
    as_json: Json = False,
) -> None:
    """Put a candidate live although the gate refused it. Trains nothing.

    Example: xtrain promote demo --reason "it knows the new product, which matters more"
    """
    from xtrain_dagster.pipeline.graph import STAGES
    from xtrain_dagster.stages.evaluate.stages import EVAL_REPORT

    if not reason.strip():
        raise UsageError("--reason must say why the gate is overridden.")
    names = [stage.name for stage in STAGES.assets]
    _launch(
        recipe,
        assignments,
        as_json,
        only=names[names.index(EVAL_REPORT.name) + 1 :],
        override_reason=reason,
        send=send,
        allow_code_execution=allow_code_execution,
    )


def _launch(recipe: str, assignments: list[str] | None, as_json: bool, **options: Any) -> None:
    gc.set_threshold(500_000)  # The workers do the work, so this process makes little garbage.
    from xtrain_dagster.cli.progress import run_with_progress
    from xtrain_dagster.cli.summary import print_summary

    outcome = run_with_progress(recipe, assignments, **options)
    if as_json:
        print_json(outcome.model_dump(mode="json"))
    else:
        print_summary(outcome)
    if outcome.error:
        sys.stdout.flush()
        say(f"\nerror: {outcome.error}")
    raise typer.Exit(outcome.exit_code)
