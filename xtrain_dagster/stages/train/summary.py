"""The checkpoint's page: its curves and figures."""

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from pydantic import JsonValue

from xtrain_dagster.base import markdown
from xtrain_dagster.stages.train.history import History

SHOWN = {
    "method": "Method",
    "steps": "Steps",
    "train_loss": "Mean training loss",
    "eval_loss": "Validation loss of the weights kept",
    "tokens": "Tokens",
    "tokens_per_second": "Tokens a second",
    "trained_parameters": "Trained parameters",
    "device": "Device",
    "devices": "Devices",
    "dtype": "Computed in",
    "path": "Path",
}


def page(history: History, metrics: dict[str, JsonValue]) -> str:
    rows = [(label, _text(metrics[name])) for name, label in SHOWN.items() if metrics.get(name)]
    curves = markdown.image(_curves(history), "Loss curve")
    return f"## Loss\n\n{curves}\n\n{markdown.table(('Figure', 'Value'), rows)}\n"


def _curves(history: History) -> Figure:
    names = [name for name in ("loss", "margin", "reward") if name in history.curve[0]]
    figure = Figure(figsize=(7, 2.8 * len(names)))
    for name, (axes,) in zip(names, figure.subplots(len(names), squeeze=False), strict=True):
        series = {"training": history.curve, "validation": history.validations}
        for label, points in series.items():
            if shown := [(point["step"], point[name]) for point in points if name in point]:
                axes.plot(*zip(*shown, strict=True), ".-" if len(shown) < 40 else "-", label=label)
        axes.set(xlabel="step", ylabel=name)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
    return figure


def _text(value: JsonValue) -> str:
    if isinstance(value, int | float):
        return f"{value:,.0f}" if isinstance(value, int) or value >= 100 else f"{value:.4g}"
    return str(value)
