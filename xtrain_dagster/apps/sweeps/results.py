"""What a search ends with: a table, a plot and the best recipe."""

import csv
import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import JsonValue

from xtrain_dagster.apps.sweeps.space import Range, Search, with_values
from xtrain_dagster.apps.sweeps.sweep import Sweep, write_recipe
from xtrain_dagster.base.files import write_atomically
from xtrain_dagster.base.numbers import loss_text
from xtrain_dagster.base.record import Record
from xtrain_dagster.pipeline.trial import Trial

if TYPE_CHECKING:
    from matplotlib.axes import Axes

COLOURS = {"best": "tab:green", "complete": "tab:blue", "pruned": "tab:red"}
PANELS_IN_A_ROW = 3


class Results(Record):
    best: Trial
    trials: tuple[Trial, ...]
    table: Path
    plot: Path
    best_recipe: Path


def write_results(sweep: Sweep, folder: Path, recipe: object) -> Results:
    """`recipe` is what the best values are written into."""
    results = Results(
        best=sweep.best(),
        trials=tuple(sweep.trials()),
        table=folder / "trials.csv",
        plot=folder / "trials.png",
        best_recipe=folder / f"{sweep.name}_best.yaml",
    )
    text = io.StringIO()
    csv.writer(text).writerows(table(results.trials, digits=17))
    write_atomically(results.table, text.getvalue())
    write_atomically(results.plot, _plot(results, sweep.search))
    write_recipe(results.best_recipe, with_values(recipe, results.best.values))
    return results


def table(trials: Sequence[Trial], digits: int = 4) -> list[list[str]]:
    """A header, and the trials from best to worst. A pruned one shows its lowest loss."""
    order = {"complete": 0, "pruned": 1}
    ranked = sorted(trials, key=lambda t: (order.get(t.state, 2), t.lowest is None, t.lowest or 0))
    rows = [["trial", "state", "validation_loss", *trials[0].values, "seconds", "note"]]
    for trial in ranked:
        values = [shown(value, digits) for value in trial.values.values()]
        loss = "" if trial.lowest is None else shown(trial.lowest, digits)
        note = (trial.error or trial.pruned_because or "").partition("\n")[0]
        rows.append([str(trial.number), trial.state, loss, *values, f"{trial.seconds:.1f}", note])
    return rows


def shown(value: JsonValue, digits: int = 4) -> str:
    if isinstance(value, float):
        return repr(float(f"{value:.{digits}g}"))
    return value if isinstance(value, str) else json.dumps(value)


def describe(trial: Trial) -> str:
    """One line on a trial that begins or has ended."""
    if trial.state == "running":
        values = ", ".join(f"{name}={shown(value)}" for name, value in trial.values.items())
        return f"Trial {trial.number}: {values}"
    if trial.state == "complete" and trial.loss is not None:
        return f"Trial {trial.number} ended on a validation loss of {loss_text(trial.loss)}."
    if trial.state == "pruned":
        return f"Trial {trial.number} was pruned: {trial.pruned_because}."
    return f"Trial {trial.number} failed: {trial.error}"


def _plot(results: Results, search: Search) -> bytes:
    from matplotlib.figure import Figure

    trials = [trial for trial in results.trials if trial.lowest is not None]
    roles = ["best" if t == results.best else t.state for t in trials]
    colours = [COLOURS.get(role, "tab:gray") for role in roles]
    losses = [trial.lowest or 0.0 for trial in trials]
    columns = min(PANELS_IN_A_ROW, 1 + len(search.space))
    rows = len(search.space) // columns + 1
    figure = Figure(figsize=(4.2 * columns, 3.4 * rows), layout="constrained")
    curves = figure.add_subplot(rows, columns, 1, ylabel="validation loss")
    for at, trial in enumerate(trials):
        shares = [point.step / point.total for point in trial.curve]
        label = None if roles[at] in roles[:at] else roles[at]
        curves.plot(shares, [p.loss for p in trial.curve], ".-", color=colours[at], label=label)
    curves.set(xlabel="share of the trial's steps", xlim=(0, 1.05))
    curves.legend(frameon=False)
    for number, (name, domain) in enumerate(search.space.items(), 2):
        axes = figure.add_subplot(rows, columns, number, xlabel=name, sharey=curves)
        axes.scatter(_places(axes, domain, [t.values[name] for t in trials]), losses, c=colours)
    seen = [point.loss for trial in trials for point in trial.curve] + losses
    if min(seen) > 0 and max(seen) > 10 * min(seen):
        curves.set_yscale("log")
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=110)
    return png.getvalue()


def _places(axes: "Axes", domain: list[JsonValue] | Range, values: list[JsonValue]) -> list[float]:
    """Where the values lie on the horizontal axis, which this sets up."""
    if isinstance(domain, Range):
        axes.set_xscale("log" if domain.log else "linear")
        return [float(value) for value in values if isinstance(value, int | float)]
    labels = [shown(choice)[:24] for choice in domain]
    axes.set_xticks(range(len(domain)), labels, rotation=30, ha="right", parse_math=False)
    return [domain.index(value) for value in values]
