"""`xtrain plan`."""

import os
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from xtrain_dagster.base.errors import UsageError, XtrainError
from xtrain_dagster.base.home import Home
from xtrain_dagster.base.numbers import file_size_text, memory_text
from xtrain_dagster.cli.options import AllowCode, Force, Json, RecipeArgument, Set, To, open_recipe
from xtrain_dagster.cli.output import print_json, print_lines, print_table, say

if TYPE_CHECKING:
    from xtrain_dagster.core.invocation import Invocation
    from xtrain_dagster.pipeline.forecast import Forecast

Send = Annotated[bool, typer.Option("--send", help="Say what would go where. Nothing is sent.")]


def plan(
    recipe: RecipeArgument,
    to: To = None,
    assignments: Set = None,
    force: Force = None,
    send: Send = False,
    allow_code_execution: AllowCode = False,
    as_json: Json = False,
) -> None:
    """Say which stages a run would build and why, and what it will cost.

    Example: xtrain plan demo --set train.optimizer.lr=0.0005
    """
    from xtrain_dagster.cli.bill_text import bill_lines
    from xtrain_dagster.launching.run import select_stages
    from xtrain_dagster.pipeline import plan as planning
    from xtrain_dagster.pipeline.bills import bills
    from xtrain_dagster.pipeline.forecast import forecast
    from xtrain_dagster.recipe.overrides import parse_assignments
    from xtrain_dagster.resources.run_options import RunOptions
    from xtrain_dagster.resources.site import gpu_resource
    from xtrain_dagster.resources.store import StoreResource
    from xtrain_dagster.runtime.expected_card import AbsentCardError
    from xtrain_dagster.stages.publish.stages import PUBLISHED_LISTING
    from xtrain_dagster.stages.train.stages import CHECKPOINT

    file = open_recipe(recipe, assignments)
    selected = select_stages(file.recipe, to, (), force or [])
    launchpad = RunOptions(
        overrides=parse_assignments(assignments or []),
        force=force or [],
        allow_code_execution=allow_code_execution,
        local_only=True,  # so that the plan is shown although a credential is missing
    )
    store = StoreResource(root=str(Home.from_environment().root))
    gpu = gpu_resource()
    try:
        run = launchpad.freeze(file.path, selected, store, gpu)
    except AbsentCardError as absent:
        _plan_without_the_card(launchpad.invocation(file, store, gpu), absent, as_json)
    steps = planning.plan(run, selected[-1])
    costs = forecast(run) if CHECKPOINT.name in steps else None
    asked, set_aside = bills(run, selected[-1]), planning.quarantined(run)
    send = (send or os.environ.get("XTRAIN_SEND") == "1") and PUBLISHED_LISTING.name in steps
    problem = _sending_problem(replace(run.invocation, send=send))
    destinations = planning.plan_sending(run, steps, send=send) if send else {}
    if as_json:
        facts = {
            "device": run.invocation.device.model_dump(),
            **_figures(costs),
            "stages": {name: step.model_dump() for name, step in steps.items()},
            "quarantined": [each.model_dump(mode="json") for each in set_aside],
            "asked": {field: bill.model_dump(mode="json") for field, bill in asked.items()},
            "destinations": {name: each.model_dump() for name, each in destinations.items()},
        }
        failure = {"exit_code": problem.exit_code, "error": str(problem)} if problem else {}
        print_json({"recipe": file.name, "ok": not problem, **failure, **facts})
    else:
        print_table(["stage", "action", "why"], [(n, s.action, s.reason) for n, s in steps.items()])
        if send:
            print("" if destinations else "\nThe recipe names no destination under publish.")
        if destinations:
            rows = [
                (n, d.status, d.address, d.reason or d.where or "") for n, d in destinations.items()
            ]
            print_table(["destination", "status", "address", ""], rows)
        sentences = _sentences(costs) if costs else ()
        print_lines(f"\nDevice: {run.invocation.device.name}", *sentences)
        for field, bill in asked.items():
            print_lines("", *bill_lines(field, bill))
        if set_aside:
            print_lines("", *(each.sentence() for each in set_aside))
    if problem:
        say(f"error: {problem}")
        raise typer.Exit(problem.exit_code)


def _plan_without_the_card(invocation: "Invocation", absent: UsageError, as_json: bool) -> NoReturn:
    from xtrain_dagster.pipeline.forecast import forecast_on_card

    try:
        costs = forecast_on_card(invocation)
    except XtrainError:  # The model cannot be found either, and a run would name the card first.
        costs = None
    if as_json:
        failure = {"ok": False, "exit_code": absent.exit_code, "error": str(absent)}
        facts = {"device": invocation.device.model_dump(), **_figures(costs)}
        print_json({"recipe": invocation.file.name, **failure, **facts})
    elif costs:
        print_lines(*_sentences(costs))
    say(f"error: {absent}")
    raise typer.Exit(absent.exit_code)


def _figures(costs: "Forecast | None") -> dict[str, object]:
    return {
        "peak_memory_bytes": {n.device: n.peak_bytes for n in costs.memory} if costs else {},
        "disk_bytes": costs and costs.disk_bytes,
        "training_steps": costs and costs.steps,
        "training_seconds": costs and costs.seconds,
        "notices": costs.notices if costs else [],
    }


def _sending_problem(invocation: "Invocation") -> UsageError | None:
    from xtrain_dagster.stages.publish.stages import check_sending

    try:
        check_sending(invocation)
    except UsageError as error:
        return error
    return None


def _sentences(costs: "Forecast") -> Iterator[str]:
    if not costs.memory:
        yield "Memory cannot be estimated, because this model's config has unfamiliar names."
    for need in costs.memory:
        of = f" of a usable {memory_text(need.capacity_bytes)}" if need.capacity_bytes else ""
        yield f"Training needs about {memory_text(need.peak_bytes)}{of} on {need.device}."
    if costs.seconds is None:
        yield f"Its time cannot be estimated, because {costs.no_time_because}."
    else:
        yield f"Its {costs.steps:,} steps take about {timedelta(seconds=round(costs.seconds))}."
    if costs.disk_bytes:
        yield f"A run that trains adds up to {file_size_text(costs.disk_bytes)} to the store."
    yield from costs.notices
