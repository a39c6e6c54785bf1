"""Getting a judge's verdicts. What is no verdict never becomes a score."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from xtrain_dagster.base.errors import StageError
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.core.stage import Reporter
from xtrain_dagster.inference.engine import UNENDED
from xtrain_dagster.stages.asking.pins import PinnedModel
from xtrain_dagster.stages.asking.request import Failure, Request
from xtrain_dagster.stages.asking.respondent import Respondent
from xtrain_dagster.stages.data.eval_sets.test_set import TestSet
from xtrain_dagster.stages.evaluate.judging.prompt import Attempt, attempt_at, request_for
from xtrain_dagster.stages.evaluate.scores import TaskScores

LOCAL_REASON_CHARACTERS = 120
"""An endpoint gets no limit: some refuse one on a string, and others ignore it and break it."""
REMEDIES: dict[Failure, str] = {
    "refused": "It refused. Run again, or choose another judge",
    "empty": "Its reply was empty. Run again, or choose another judge",
    "unreadable": "Its reply could not be read. Run again, or choose a judge that keeps to JSON",
    "cut off": "Its reply was cut off. Raise eval.judge.max_tokens",
    "too long": "That is too long for it. Choose a judge with a longer context",
}


class Mark(NamedTuple):
    is_acceptable: bool
    reason: str


NOT_ENDED = Mark(is_acceptable=False, reason="The answer did not end, so the judge was not asked.")


def judge_of(model: PinnedModel, invocation: Invocation, reporter: Reporter) -> Respondent:
    """A missing verdict stops a run, so the next run must be able to ask for it again."""
    return Respondent(model, invocation, reporter, retry_failed=True)


def requests_for(
    model: PinnedModel, attempts: Sequence[Attempt], rubric: str | None
) -> list[Request]:
    longest = LOCAL_REASON_CHARACTERS if model.local else None
    return [request_for(each, rubric, longest) for each in attempts]


def marks_of(
    judge: Respondent, attempts: Sequence[Attempt], rubric: str | None, note: str
) -> list[Mark]:
    return ask_for_marks(judge, attempts, requests_for(judge.model, attempts, rubric), note)


def ask_for_marks(
    judge: Respondent, attempts: Sequence[Attempt], requests: Sequence[Request], note: str
) -> list[Mark]:
    judge.require_budget(judge.estimate(requests))
    marks = []
    for attempt, reply in zip(attempts, judge.ask(requests, len(requests), note), strict=True):
        if reply.failure:
            raise StageError(
                f"{note}: the judge {judge.model.name} gave no verdict on the answer to "
                f"{attempt.id} ({attempt.prompt[:60]!r}). {REMEDIES[reply.failure]}."
            )
        verdict = json.loads(reply.text)
        reason = verdict["reason"].encode(errors="replace").decode()
        marks.append(Mark(verdict["acceptable"], reason.strip()))
    return marks


def judged(judge: Respondent, test: TestSet, answered: TaskScores) -> TaskScores:
    """`answered` with the judge's marks and reasons."""
    if not answered.is_finite:
        return answered
    ended = {
        n: attempt_at(item, answer)
        for n, (item, answer) in enumerate(zip(test.items, answered.answers, strict=True))
        if not answer.startswith(UNENDED)
    }
    given = marks_of(judge, [*ended.values()], test.marking.rubric, test.task.name)
    found = dict(zip(ended, given, strict=True))
    marks = [found.get(n, NOT_ENDED) for n in range(len(test.items))]
    values = tuple(100.0 * each.is_acceptable for each in marks)
    reasons = tuple(each.reason for each in marks)
    ids = tuple(item.id for item in test.items)
    return answered.model_copy(update={"values": values, "reasons": reasons, "ids": ids})
