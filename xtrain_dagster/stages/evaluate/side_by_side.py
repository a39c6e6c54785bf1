"""The student beside its teacher. The teacher is no rival: nothing here enters the verdict."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean

from xtrain_dagster.base.errors import StageError, UsageError
from xtrain_dagster.inference.engine import NotANumberError
from xtrain_dagster.models.weights import Weights
from xtrain_dagster.stages.data.eval_sets.items import Item
from xtrain_dagster.stages.data.eval_sets.test_set import TestSet
from xtrain_dagster.stages.evaluate.figures import Side, SideBySide
from xtrain_dagster.stages.evaluate.held import is_held
from xtrain_dagster.stages.evaluate.judged_answers import evenly
from xtrain_dagster.stages.evaluate.metrics import exact_match
from xtrain_dagster.stages.evaluate.paired import CONFIDENCE, compare
from xtrain_dagster.stages.evaluate.replies import KeptEngine
from xtrain_dagster.stages.evaluate.scorer import Scorer
from xtrain_dagster.stages.evaluate.scores import ModelScores, TaskScores
from xtrain_dagster.stages.evaluate.teacher_replies import (
    TEACHER_REPLIES,
    TeacherReplies,
    TeacherReply,
)
from xtrain_dagster.store.entry import Entry

MOST_TIMED = 100


@dataclass(frozen=True)
class Pairing:
    """The items of a suite that the teacher has answered."""

    test: TestSet
    places: list[int]
    """Theirs in the whole suite."""
    replies: list[TeacherReply]
    left_out: int


class TeacherComparison:
    def __init__(self, scorer: Scorer, teacher_answers: Entry) -> None:
        self.scorer = scorer
        self.stored = TeacherReplies.read(teacher_answers.path / TEACHER_REPLIES)
        self.pairings = list(self._pair())
        self.seconds: dict[str, float] = {}
        self.notices: list[str] = []

    def time_student(self, weights: Weights) -> None:
        """Before the weights answer anything else, which a server would have in its cache."""
        with suppress(NotANumberError):  # The gate refuses for that.
            for test in (each.test for each in self.pairings):
                self.seconds[test.task.name] = _seconds_per_answer(self.scorer, weights, test)

    def results(self, student: ModelScores) -> dict[str, SideBySide]:
        """By task."""
        found = {}
        for each in self.pairings:
            name = each.test.task.name
            try:
                theirs = _teacher_marks(self.scorer, each.test, each.replies)
            except (StageError, UsageError) as error:  # A judge gave no verdict, or met its cap.
                if not each.test.is_judged:
                    raise
                self.notices.append(f"The teacher is not compared on {name}. {error}")
                continue
            if student.tasks[name].is_finite and theirs.is_finite:
                found[name] = self._result(each, student.tasks[name].only(each.places), theirs)
        return found

    def _pair(self) -> Iterator[Pairing]:
        for test in (test for test in self.scorer.tests if test.task.name in self.stored.suites):
            suite = self.stored.suites[test.task.name]
            by_id = {reply.id: reply for reply in suite.items}
            if places := [n for n, item in enumerate(test.items) if item.id in by_id]:
                answered = test.with_items(test.items[n] for n in places)
                replies = [by_id[item.id] for item in answered.items]
                yield Pairing(answered, places, replies, suite.left_out)

    def _result(self, pairing: Pairing, own: TaskScores, theirs: TaskScores) -> SideBySide:
        task, replies, stored = pairing.test.task, pairing.replies, self.stored
        device = self.scorer.job.invocation.device
        where = device.name if device.count == 1 else f"{device.count} x {device.name}"
        seconds = self.seconds.get(task.name)
        difference = compare(task, own, theirs, 1 - CONFIDENCE)
        return SideBySide(
            teacher_name=stored.teacher,
            items=task.items,
            teacher=_teacher_side(stored, replies, fmean(theirs.values), where),
            student=Side(score=fmean(own.values), seconds_per_answer=seconds, device=where),
            delta=difference.delta,
            interval=difference.interval,
            timed_items=min(task.items, MOST_TIMED),
            teacher_failures=Counter(reply.failure for reply in replies if reply.failure),
            left_out=pairing.left_out,
            closed_book=stored.closed_book,
        )


def _teacher_marks(scorer: Scorer, test: TestSet, replies: Sequence[TeacherReply]) -> TaskScores:
    points = [0.0] * len(replies)
    if usable := [n for n, reply in enumerate(replies) if not reply.failure]:
        answered = test.with_items(test.items[n] for n in usable)
        marks = scorer.mark(answered, [replies[n].text for n in usable])
        for n, value in zip(usable, marks.values, strict=True):
            points[n] = value
    return TaskScores.of_marks(test.task, points)


def _teacher_side(
    stored: TeacherReplies, replies: Sequence[TeacherReply], score: float, device: str
) -> Side:
    prompt = 1000 * fmean(reply.prompt_tokens for reply in replies)
    written = 1000 * fmean(reply.completion_tokens for reply in replies)
    times = [reply.seconds for reply in replies if reply.seconds]
    side = Side(
        score=score,
        seconds_per_answer=fmean(times) if times else None,
        device=device if stored.runs_here else None,
    )
    if not all(reply.is_counted for reply in replies):
        return side
    cost = stored.price.of(prompt, written) if stored.price else None
    counts = {"prompt_tokens_per_1000": prompt, "reply_tokens_per_1000": written}
    return side.model_copy(update={**counts, "cost_per_1000": cost})


def _seconds_per_answer(scorer: Scorer, weights: Weights, test: TestSet) -> float:
    """Where they are asked together as the gate asks them. Loading is left out."""
    from xtrain_dagster.stages.evaluate.suite_scores import score_answers, score_labels

    subject, answering = scorer.subject_for(weights, test), scorer.answering
    assert isinstance(subject.engine, KeptEngine), "the gate's subjects keep their replies"
    whole = next(each for each in scorer.tests if each.task.name == test.task.name)
    has_labels, items = is_held(whole, answering.labels), evenly(test.items, MOST_TIMED)

    def answer(some: list[Item]) -> None:
        if has_labels:
            score_labels(subject, test.task, some, exact_match, answering)
        else:
            score_answers(subject, test.task, some, exact_match, answering.answer_schema)

    with subject.engine.keeping_nothing():
        answer(items[:1])  # It loads the model, and an engine's first pass is slow.
        began = time.perf_counter()
        answer(items)
        return (time.perf_counter() - began) / len(items)
