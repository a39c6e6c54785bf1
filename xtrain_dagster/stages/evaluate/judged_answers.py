"""What a report keeps of a judge: its test, and its reasons for some of the candidate's marks."""

from collections.abc import Sequence
from typing import TypeVar

from xtrain_dagster.stages.data.eval_sets.test_set import TestSet
from xtrain_dagster.stages.evaluate.gate import shortened
from xtrain_dagster.stages.evaluate.judging.results import JudgeResults
from xtrain_dagster.stages.evaluate.report import JudgedAnswer, JudgedSample, Judging
from xtrain_dagster.stages.evaluate.scores import ModelScores, TaskScores

WRONG_SHOWN, RIGHT_SHOWN = 50, 10

T = TypeVar("T")


def judging_of(results: JudgeResults, tests: Sequence[TestSet], own: ModelScores) -> Judging:
    samples = {
        test.task.name: _sample(test, scores)
        for test in tests
        if (scores := own.tasks[test.task.name]).reasons
    }
    suites = []
    for suite in results.suites:  # The planted answers are on the page of the judge's test.
        kinds = tuple(kind.model_copy(update={"examples": ()}) for kind in suite.kinds)
        suites.append(suite.model_copy(update={"kinds": kinds}))
    return Judging(judge=results.judge, tested=tuple(suites), samples=samples)


def evenly(items: Sequence[T], most: int) -> list[T]:
    """A test's file is often sorted, so that its first items say little of the others."""
    count = min(most, len(items))
    return [items[n * len(items) // count] for n in range(count)]


def _sample(test: TestSet, scores: TaskScores) -> JudgedSample:
    wrong = [n for n, value in enumerate(scores.values) if not value]
    right = [n for n, value in enumerate(scores.values) if value]
    items = [
        JudgedAnswer(
            id=test.items[n].id,
            prompt=shortened(test.items[n].prompt),
            reference=shortened(test.items[n].reference),
            answer=shortened(scores.answers[n]),
            is_right=bool(scores.values[n]),
            reason=shortened(scores.reasons[n]),
        )
        for n in [*evenly(wrong, WRONG_SHOWN), *evenly(right, RIGHT_SHOWN)]
    ]
    return JudgedSample(wrong=len(wrong), right=len(right), items=tuple(items))
