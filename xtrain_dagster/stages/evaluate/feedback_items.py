"""A task's scores without its items from feedback, which are mostly a release's mistakes."""

from collections.abc import Iterator, Sequence

from xtrain_dagster.base.numbers import change_text, score_text
from xtrain_dagster.stages.data.eval_sets.items import Item, Task
from xtrain_dagster.stages.evaluate.paired import compare
from xtrain_dagster.stages.evaluate.report import OnOthers, Report, TaskReport, WithoutFeedback
from xtrain_dagster.stages.evaluate.scores import TaskScores
from xtrain_dagster.stages.evaluate.slices import slices_of


def without_feedback(task: Task, items: Sequence[Item], own: TaskScores) -> WithoutFeedback | None:
    if len(others := _others(items)) == len(items):
        return None
    return WithoutFeedback(
        left_out=tuple(n for n, item in enumerate(items) if item.from_feedback),
        score=own.only(others).score(task),
        slices=tuple(slices_of(task, [items[n] for n in others], own.only(others))),
    )


def on_others(
    task: Task, items: Sequence[Item], own: TaskScores, theirs: TaskScores, alpha: float
) -> OnOthers | None:
    """None unless there are items of both kinds."""
    if len(others := _others(items)) == len(items):
        return None
    own, theirs = own.only(others), theirs.only(others)
    score, own_score = theirs.score(task), own.score(task)
    if score is None or own_score is None:
        return None
    delta = compare(task, own, theirs, alpha).delta
    return OnOthers(items=len(others), score=score, own_score=own_score, delta=delta)


def against_on_others(each: TaskReport) -> str:
    """What follows the sentence on a comparison with the live release."""
    task, live = each.task, each.against("live")
    if not live or not each.without_feedback:
        return ""
    if not (found := live.without_feedback):
        return " They all came as feedback." if each.without_feedback.score is None else ""
    change = change_text(task, found.delta) if found.delta else "no change"
    return (
        f" On the {found.items} that did not come as feedback: {score_text(task, found.own_score)} "
        f"against {score_text(task, found.score)}, {change}."
    )


def feedback_caveats(report: Report) -> Iterator[str]:
    for each in report.tasks:
        if not (rest := each.without_feedback):
            continue
        task, count = each.task, len(rest.left_out)
        others = "For a fair score, add a suite of ordinary requests."
        if rest.score is not None:
            others = f"On the other {task.items - count:,} it is {score_text(task, rest.score)}."
        yield (
            f"{task.name}: {count:,} of its {task.items:,} items came as feedback. Where people "
            "mostly correct mistakes, the score is worse than on traffic, and a gain over the "
            f"release that made them looks larger than it is. {others}"
        )


def _others(items: Sequence[Item]) -> list[int]:
    return [n for n, item in enumerate(items) if not item.from_feedback]
