"""Builds `baseline_report`."""

from collections.abc import Iterator

from xtrain_dagster.base import markdown
from xtrain_dagster.base.hashing import hash_file
from xtrain_dagster.base.numbers import score_text
from xtrain_dagster.core.stage import Reporter
from xtrain_dagster.stages.data.eval_sets.items import Task
from xtrain_dagster.stages.evaluate.figures import BaselineMetrics, TaskScore
from xtrain_dagster.stages.evaluate.paired import score_interval
from xtrain_dagster.stages.evaluate.scorer import Scorer
from xtrain_dagster.stages.evaluate.scores import SCORES, ModelScores
from xtrain_dagster.stages.evaluate.stages import ScoreJob
from xtrain_dagster.store.entry import PAGE, Output


def build(job: ScoreJob, reporter: Reporter) -> Output:
    with Scorer(job, reporter) as scorer:
        scores = scorer.scores(job.pins.baseline)
    scores.write(job.out / SCORES)
    results = [(task, scores.tasks[task.name].score(task)) for task in scorer.tasks]
    rows = [(task.name, task.metric, task.items, score_text(task, s)) for task, s in results]
    table = markdown.table(["Task", "Metric", "Items", "Score"], rows)
    title = markdown.escape(job.pins.baseline.name)
    page = f"### {title}\n\n{table if rows else 'The recipe has nothing to score.'}\n"
    (job.out / PAGE).write_text(page, encoding="utf-8")
    metrics = BaselineMetrics(tasks={task.name: TaskScore(score=score) for task, score in results})
    return Output(identity=hash_file(job.out / SCORES), metrics=metrics.as_json())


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
