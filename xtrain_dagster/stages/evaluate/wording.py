"""A report's sentences: how the candidate stands, what to bear in mind, and what to do."""

from collections.abc import Iterator, Sequence

from xtrain_dagster.base.numbers import change_text, score_text
from xtrain_dagster.recipe.evaluation import Regression
from xtrain_dagster.recipe.schema import Recipe
from xtrain_dagster.stages.data.eval_sets.items import Task
from xtrain_dagster.stages.data.eval_sets.test_set import TestSet
from xtrain_dagster.stages.evaluate.feedback_items import against_on_others, feedback_caveats
from xtrain_dagster.stages.evaluate.gate import score_against
from xtrain_dagster.stages.evaluate.paired import score_interval
from xtrain_dagster.stages.evaluate.report import Report
from xtrain_dagster.stages.evaluate.scores import ModelScores


def against_live(report: Report) -> Iterator[str]:
    for each in report.all_tasks:
        task, found = each.task, each.against("live")
        if found and task.basis != "trained":
            change = change_text(task, found.delta) if found.delta else "no change"
            yield f"{score_against(task, found, found.name)}, {change}.{against_on_others(each)}"


def advice(recipe: str, report: Report, *, lost_live: bool) -> Iterator[str]:
    """`lost_live`: the live release could not be compared with."""
    if report.verdict != "fail":
        return
    tasks = report.all_tasks
    refusals = [(each.task, found) for each in tasks for found in each.comparisons if found.refused]
    if lost_live:
        yield f"Restore what is missing, or make a sound release live: xtrain rollback {recipe}"
    elif refusals:
        yield "Mend the data or the recipe, and run again. report.html has the worse answers."
    is_about_the_past = any(task.basis != "today" for task, _ in refusals) or all(
        found.role == "champion" for _, found in refusals
    )
    if is_about_the_past:
        yield (
            "If the right answers have changed, or an earlier test or champion is to count no "
            f'more: xtrain run {recipe} --accept-test "WHY"'
        )
    yield f'To release these weights anyway: xtrain promote {recipe} --reason "WHY"'


def caveats(recipe: Recipe, report: Report, own: ModelScores) -> Iterator[str]:
    if report.verdict == "ungated":
        yield (
            "No task or validation set can refuse this model, so it is ungated and is never sent "
            "out. Add eval.suites, eval.harness.tasks or data.eval_split."
        )
    yield from _own_rules(recipe.eval.regression, report)
    yield from feedback_caveats(report)
    for each in (each for each in report.tasks if each.score is not None):
        name, live = each.task.name, each.against("live")
        if cut := own.tasks[name].cut_prompts:
            yield f"{name}: {cut} prompts were too long for the model, and lost their beginning."
        if live and live.items and live.items < each.task.items:
            yield (
                f"{name}: {live.name} was trained on {each.task.items - live.items} of the items, "
                "so the comparison with it leaves them out."
            )
        if each.comparisons and all(found.detectable_drop is None for found in each.comparisons):
            yield f"{name}: with {each.task.items} items, chance decides much. Add items."


def agreement_caveats(tests: Sequence[TestSet]) -> Iterator[str]:
    suites = [test for test in tests if test.task.source == "suite"]
    for test in (test for test in suites or tests if test.task.agreement_with):
        task, written = test.task, sum(item.teacher is not None for item in test.items)
        share = "its" if written == task.items else f"{written:,} of its {task.items:,}"
        yield (
            f"{task.name}: {task.agreement_with} wrote {share} references, so the score is "
            "agreement with that teacher. To learn whether the answers are right, add a suite "
            "that people have answered."
        )


def without_teacher(tests: Sequence[TestSet]) -> Iterator[str]:
    for task in (test.task for test in tests):
        if task.source == "suite" and task.metric == "loss" and not task.agreement_with:
            yield (
                f"{task.name}: a loss marks no answer, so the teacher is not set beside the "
                "student. For that, give the suite another metric, such as judge."
            )


def weak_baselines(tasks: list[Task], scores: ModelScores) -> Iterator[str]:
    """Where the baseline is so poor that any candidate would pass against it."""
    for task in tasks:
        own = scores.tasks.get(task.name)
        if own is None or not own.is_finite or task.unit != "points" or not task.higher_is_better:
            continue
        score, interval = own.score(task), score_interval(task, own)
        if task.chance is not None and (interval is None or interval[0] <= task.chance):
            yield (
                f"{task.name}: the baseline's {score_text(task, score)} cannot be told from "
                f"guessing ({score_text(task, task.chance)}), so passing against it says little."
            )
        elif score == 0:
            yield (
                f"{task.name}: the baseline scores 0, so no candidate can fall below it. "
                "A positive threshold would demand a gain."
            )


def _own_rules(regression: Regression, report: Report) -> Iterator[str]:
    listed = {each.task.of or each.task.name for each in report.all_tasks}
    for name, own in sorted(regression.per_task.items()):
        field = f"eval.regression.per_task.{name}"
        if name not in listed:
            yield f"{field} did not apply, because that task was not scored."
        elif own == "report_only":
            yield f"{field} is report_only, so no drop on that task is refused."
        else:
            yield f"{field} holds that task to the recipe's own threshold of {own:+g}."
    for name in ("threshold_pct", "release_threshold_pct"):
        if (own := getattr(regression, name)) < getattr(Regression(), name):
            yield f"eval.regression.{name} lets a drop as far as {own:+g} pass."
