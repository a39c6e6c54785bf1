"""The summary that a run ends on."""

from collections.abc import Callable
from typing import Any

from xtrain_dagster.cli.output import plain, print_table
from xtrain_dagster.launching.outcome import Outcome, StageOutcome

Metrics = dict[str, Any]


def _change(scores: Metrics, delta: float | None) -> str:
    """A loss that falls is a gain, which a sign alone would not say."""
    if delta is None:
        return "none"
    if scores["unit"] == "points":
        return f"{delta:+.2f}"
    return f"{abs(delta):.2f}% {'worse' if delta < 0 else 'better'}"


def _shards(metrics: Metrics) -> str:
    dropped = [f"{n:,} {why.replace('_', ' ')}" for why, n in metrics["dropped"].items() if n]
    kept = f"{metrics['rows_kept']:,} of {metrics['rows_read']:,} rows kept"
    return f"{kept} ({', '.join(dropped)})" if dropped else kept


def _checkpoint(metrics: Metrics) -> str:
    warm = metrics.get("warm_start")
    start = (
        f"from release {warm['parent_release']} on {warm['new_rows']:,} new rows, " if warm else ""
    )
    return (
        f"{start}loss {metrics['train_loss']:.3f} over {metrics['steps']} steps, "
        f"{metrics['tokens_per_second']:,.0f} tokens/s on {metrics['device']}"
    )


HEADLINES: dict[str, Callable[[Metrics], str]] = {
    "dataset_shards": _shards,
    "checkpoint": _checkpoint,
    "eval_report": lambda m: m["verdict"],
    "quantized_weights": lambda m: f"{m['scheme']}, {m['bytes'] / 1e6:,.0f} MB, {m['verdict']}",
    "serving_bundle": lambda m: m["backend"],
    "published_listing": lambda m: f"release {m['release']}, {'live' if m['live'] else 'not live'}",
}


def print_summary(outcome: Outcome) -> None:
    stages = outcome.stages
    if all(stage.path is None for stage in stages.values()) and outcome.error:
        return
    print()
    rows = [
        (name, stage.status, f"{stage.seconds:.1f}" if stage.path else "", _headline(name, stage))
        for name, stage in stages.items()
    ]
    _print_scores(stages)
    print_table(["stage", "status", "seconds", ""], rows)
    notices = {text: name for name, stage in stages.items() if stage.path for text in stage.notices}
    if notices:
        print("\n" + plain("\n".join(f"note ({name}): {text}" for text, name in notices.items())))
    if (report := stages.get("eval_report")) and report.path:
        print(plain(f"\nReport:  {report.path / 'report.html'}"))
    if (release := stages.get("published_listing")) and release.path:
        print(plain(f"Release: {release.path}"))
        destinations: Any = release.metrics["destinations"]
        for name, each in destinations.items():
            if each["status"] == "published" and name != "local":
                print(plain(f"  {name}: {each.get('where') or each['address']}"))


def _headline(name: str, stage: StageOutcome) -> str:
    if stage.status == "skipped":
        return " ".join(stage.notices)
    return HEADLINES[name](stage.metrics) if stage.metrics and name in HEADLINES else ""


def _print_scores(stages: dict[str, StageOutcome]) -> None:
    def tasks_of(name: str) -> Any:
        return stages[name].metrics.get("tasks", {}) if name in stages else {}

    def number(value: float | None) -> str:
        return "none" if value is None else f"{value:.2f}"

    tasks, quantized = tasks_of("eval_report"), tasks_of("quantized_weights")
    if not tasks:
        return
    has_live = any(scores.get("live") is not None for scores in tasks.values())
    rival, change = ("live", "live_delta") if has_live else ("baseline", "delta")
    columns: dict[str, Callable[[str], str]] = {
        rival: lambda task: number(tasks[task][rival]),
        "candidate": lambda task: number(tasks[task]["score"]),
        "change": lambda task: _change(tasks[task], tasks[task][change]),
    }
    if quantized:
        columns["quantized"] = lambda task: number(quantized.get(task, {}).get("score"))
    if has_live:
        columns["baseline"] = lambda task: number(tasks[task]["baseline"])
    print_table(["task", *columns], [[t, *(cell(t) for cell in columns.values())] for t in tasks])
    print()
