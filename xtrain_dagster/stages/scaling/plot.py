"""A fit's picture: the curves, the best size by compute, and the loss by compute."""

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from xtrain_dagster.stages.scaling.bootstrap import interval
from xtrain_dagster.stages.scaling.fit import Fit
from xtrain_dagster.stages.scaling.isoflop import curves_of, parabola_of
from xtrain_dagster.stages.scaling.target import Target

PARAMETRIC, TARGET = "C0", "C3"


def draw(fit: Fit, target: Target | None) -> Figure:
    figure = Figure(figsize=(12, 3.7), layout="constrained")
    curves, sizes, losses = figure.subplots(1, 3)
    budgets = [point.compute_budget for point in fit.runs] + ([target.flops] if target else [])
    span = np.geomspace(min(budgets) / 1.3, max(budgets) * 1.3, 40).tolist()
    _curves(curves, fit)
    _sizes(sizes, fit, span)
    _losses(losses, fit, span)
    if target:
        sizes.plot(target.flops, target.parameters, "*", color=TARGET, ms=11, label="target")
        losses.plot(target.flops, target.predicted_loss, "*", color=TARGET, ms=11, label="target")
    _tick(sizes.yaxis)
    for axes in figure.axes:
        axes.set_xscale("log")
        _tick(axes.xaxis)
        axes.spines[["top", "right"]].set_visible(False)
        if axes.get_legend_handles_labels()[0]:
            axes.legend(frameon=False, fontsize=8)
    return figure


def _tick(axis: Axis) -> None:
    """A study may span less than two powers of ten, which alone would hardly label the axis."""
    low, high = axis.get_view_interval()
    axis.set_minor_formatter(NullFormatter())
    if high < 100 * low:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter(lambda value, _: f"{value:.0e}")


def _curves(axes: Axes, fit: Fit) -> None:
    shade = LogNorm(fit.runs[0].compute_budget, fit.runs[-1].compute_budget * 1.5)
    colours = colormaps["viridis"]
    axes.scatter(
        [point.parameters for point in fit.runs],
        [point.final_loss for point in fit.runs],
        color=colours(shade([point.compute_budget for point in fit.runs])),
        s=16,
    )
    curves = curves_of(fit.runs) if fit.isoflop else {}
    for flops, curve in curves.items():
        ends = [point.parameters for point in curve]
        sizes = np.geomspace(min(ends), max(ends), 40)
        fitted = np.polyval(parabola_of(curve), np.log(sizes))
        axes.plot(sizes, fitted, color=colours(shade(flops)), lw=1)
        axes.annotate(
            f"{flops:.3g}", (sizes[-1], fitted[-1]), (6, -3), textcoords="offset points", size=8
        )
    axes.margins(x=0.15)
    title = "IsoFLOP curves, by FLOPs" if fit.isoflop else "Runs, lighter with more compute"
    axes.set(title=title, xlabel="parameters", ylabel="final loss")


def _sizes(axes: Axes, fit: Fit, span: list[float]) -> None:
    law = fit.parametric
    if any(best := [law.best_size(flops) for flops in span]):
        label = f"parametric, a = {law.beta / (law.alpha + law.beta):.2f}"
        axes.plot(span, np.array(best, float), color=PARAMETRIC, label=label)
    for name, colour, marker in (("min_point", "C1", "s"), ("parabola", "C2", "o")):
        if power := getattr(fit.isoflop, name, None):
            label = f"{name.replace('_', '-')}, a = {power.a:.2f}"
            axes.plot(span, [*map(power.parameters, span)], "--", color=colour, lw=1, label=label)
            optima = [(each.compute_budget, each.parameters) for each in power.optima]
            axes.plot(*zip(*optima, strict=True), marker, color=colour, ms=4)
    axes.set(title="Best size", xlabel="FLOPs", ylabel="parameters", yscale="log")


def _losses(axes: Axes, fit: Fit, span: list[float]) -> None:
    law, line = fit.parametric, []
    runs = [(point.compute_budget, point.final_loss) for point in fit.runs]
    axes.plot(*zip(*runs, strict=True), ".", color="0.55", label="runs")
    for flops in span:
        if size := law.best_size(flops):
            tokens = flops / 6 / size
            band = interval([each.loss(size, tokens) for each in law.draws]) or (np.nan, np.nan)
            line.append((flops, law.loss(size, tokens), *band))
    if line:
        budgets, best, low, high = zip(*line, strict=True)
        axes.plot(budgets, best, color=PARAMETRIC, label="parametric, at the best size")
        axes.fill_between(budgets, low, high, color=PARAMETRIC, alpha=0.2, lw=0, label="95%")
    axes.set(title="Loss by compute", xlabel="FLOPs", ylabel="final loss")
