"""The summary that a run ends on."""

from xtrain_dagster.base.numbers import change_text, delta_text, score_text, seconds_text
from xtrain_dagster.cli.output import print_lines, print_table
from xtrain_dagster.launching.outcome import Outcome, StageOutcome
from xtrain_dagster.pipeline.graph import STAGES
from xtrain_dagster.stages.evaluate.figures import GateMetrics, TaskFigures
from xtrain_dagster.stages.evaluate.stages import EVAL_REPORT
from xtrain_dagster.stages.publish.stages import PUBLISHED_LISTING, ListingMetrics
from xtrain_dagster.stages.publish.survey import Standing
from xtrain_dagster.stages.quantize.stages import QUANTIZED_WEIGHTS


def print_summary(outcome: Outcome) -> None:
    set_aside = [each.sentence() for each in outcome.quarantined]
    _print_stages(outcome, set_aside)
    if set_aside:
        print_lines("", *set_aside)


def _print_stages(outcome: Outcome, said_last: list[str]) -> None:
    stages = outcome.stages
    if all(stage.path is None for stage in stages.values()) and outcome.error:
        return
    print()
    report = stages.get(EVAL_REPORT.name)
    if tasks := _tasks(report):
        _print_scores(tasks, _tasks(stages.get(QUANTIZED_WEIGHTS.name)))
    # The confidence that is served is that of the last gate.
    gates = (stages.get(QUANTIZED_WEIGHTS.name), report)
    last = next((gate for gate in gates if gate and gate.metrics), None)
    if last and (confidence := GateMetrics.of(last).confidence):
        print_lines(confidence.sentence(), "")
    if last and (lines := GateMetrics.of(last).sentences()):
        print_lines(*lines, "")
    print_table(["stage", "status", "seconds", ""], (_row(*each) for each in stages.items()))
    notices = {text: name for name, stage in stages.items() if stage.path for text in stage.notices}
    if notices := {text: name for text, name in notices.items() if text not in said_last}:
        print_lines("", *(f"note ({name}): {text}" for text, name in notices.items()))
    if report and report.path:
        print_lines(f"\nReport:  {report.path / 'report.html'}")
    if (release := stages.get(PUBLISHED_LISTING.name)) and release.path:
        print_lines(f"Release: {release.path}")
        for name, each in ListingMetrics.of(release).destinations.items():
            if isinstance(each, Standing) and each.status == "published":
                print_lines(f"  {name}: {each.where or each.address}")


def _row(name: str, stage: StageOutcome) -> list[str]:
    headline = " ".join(stage.notices) if stage.status == "skipped" else ""
    if name not in STAGES.stages:  # An asset after the release, such as predictions.
        headline = str(stage.path or "")
    elif stage.metrics:
        headline = STAGES[name].metrics.of(stage).headline()
    return [name, stage.status, seconds_text(stage.seconds) if stage.path else "", headline]


def _tasks(gate: StageOutcome | None) -> dict[str, TaskFigures]:
    return GateMetrics.of(gate).tasks if gate and gate.metrics else {}


def _print_scores(tasks: dict[str, TaskFigures], quantized: dict[str, TaskFigures]) -> None:
    has_live = any(task.live is not None for task in tasks.values())
    rival, rows = "live" if has_live else "baseline", []
    for name, task in tasks.items():
        row = {
            "task": task.title(name),
            rival: score_text(task, task.live if has_live else task.baseline),
            "candidate": score_text(task, task.score),
            "change": _change(task, task.live_delta if has_live else task.delta),
        }
        if quantized:
            row["quantized"] = score_text(
                task, quantized[name].score if name in quantized else None
            )
        if has_live:
            row["baseline"] = score_text(task, task.baseline)
        rows.append(row)
    print_table([*rows[0]], ([*row.values()] for row in rows))
    print()


def _change(task: TaskFigures, delta: float | None) -> str:
    if delta is None or task.unit == "points":
        return delta_text(task, delta)
    return change_text(task, delta)
