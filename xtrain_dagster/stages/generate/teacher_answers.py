"""Builds `teacher_answers`: the teacher answers the test as it answered the rows."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import pyarrow.parquet as pq

from xtrain_dagster.base.errors import XtrainError
from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.core.builder import Builder
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.core.stage import Reporter, Silence
from xtrain_dagster.inference.answering import Answering
from xtrain_dagster.releases.registry import Registry
from xtrain_dagster.releases.release import TRAINED_ROWS
from xtrain_dagster.stages.asking.request import Request
from xtrain_dagster.stages.asking.respondent import Respondent
from xtrain_dagster.stages.asking.shares import Share
from xtrain_dagster.stages.data.eval_sets.items import HELD_OUT, REWORDED, Item, read_items
from xtrain_dagster.stages.data.eval_sets.test_set import Marking, TestSet, with_system_prompt
from xtrain_dagster.stages.data.excluded_hashes import Exclusions
from xtrain_dagster.stages.data.row import without_weights
from xtrain_dagster.stages.data.schema_rows import SchemaRows
from xtrain_dagster.stages.data.stages import DATASET_SHARDS
from xtrain_dagster.stages.data.wording import fingerprint
from xtrain_dagster.stages.evaluate.held import is_held
from xtrain_dagster.stages.evaluate.pins import SuitePin
from xtrain_dagster.stages.evaluate.stages import ANSWERING_RULES, read_answering
from xtrain_dagster.stages.evaluate.suites import own_task, read_suite, scorable
from xtrain_dagster.stages.evaluate.teacher_replies import (
    TEACHER_REPLIES,
    SuiteReplies,
    TeacherReplies,
    TeacherReply,
)
from xtrain_dagster.stages.generate.answers import AnswerWriting
from xtrain_dagster.stages.generate.build import read_files
from xtrain_dagster.stages.generate.teacher_stage import TEACHER_ANSWERS, TeacherJob, TeacherPins
from xtrain_dagster.store.entry import Entry, Output

MOST_ITEMS = 500
"""Of a suite. They give a difference to within about 3 points."""


@dataclass(frozen=True)
class Asked:
    items: list[Item]
    requests: list[Request]
    left_out: int


@dataclass(frozen=True)
class Questioning:
    """What the teacher is asked of each suite. For a plan, the earlier stages may be missing."""

    invocation: Invocation
    pins: TeacherPins
    shards: Entry | None
    answering: Answering | None
    reporter: Reporter

    @property
    def suites(self) -> list[SuitePin]:
        return [suite for suite in self.pins.items.suites if suite.metric != "loss"]

    def of(self, suite: SuitePin) -> Asked:
        whole = self._items(suite)
        peoples = [item for item in whole if not item.teacher]
        unseen = [item for item in peoples if not self._was_seen(item)]
        # By a hash, so that a test that grows keeps most of those that were paid for.
        items = sorted(unseen, key=lambda item: hash_value(item.question))[:MOST_ITEMS]
        labels = self.answering.labels if self.answering else ()
        task = own_task(suite.name, "suite", suite.metric, whole)
        test = TestSet(task=task, items=tuple(whole), marking=Marking())
        # The student is not held to its labels on such a suite either.
        is_free = bool(labels) and not is_held(test, labels)
        requests = [self._request(item, is_free=is_free) for item in items]
        return Asked(items, requests, len(peoples) - len(unseen))

    def _items(self, suite: SuitePin) -> list[Item]:
        invocation, data = self.invocation, self.invocation.recipe.data
        if suite.path:
            excluded = self.pins.items.excluded
            exclusions = Exclusions.of(invocation.home, invocation.file.name, excluded)
            _, items = read_suite(suite, data, exclusions, redactor=invocation.redactor)
            if suite.transform:
                reworded = {item.id: item for item in self._from_data.get(REWORDED, ())}
                items = [reworded.get(item.id, item) for item in items]
        else:
            place = f"data.test_split: suite {suite.name}"
            items = scorable(suite, self._from_data.get(HELD_OUT, []), place)
        if self.answering is None:
            return items
        old, served = data.system_prompt or None, self.answering.system_prompt
        return [with_system_prompt(item, old, served) for item in items]

    def _request(self, item: Item, *, is_free: bool) -> Request:
        about = (item.row_id, str(item.origin))  # An id does not outlast a new system prompt.
        if self._writing is None or is_free:
            turns = without_weights(item.messages)
            return Request(messages=tuple(turns), about=about, tools=item.tools)
        return self._writing.request(item.messages, item.tools, about)

    def _was_seen(self, item: Item) -> bool:
        return not self._seen.isdisjoint((item.origin, fingerprint(item.question)))

    @cached_property
    def _from_data(self) -> Mapping[str, list[Item]]:
        return read_items(self.shards.path) if self.shards else {}

    @cached_property
    def _writing(self) -> AnswerWriting | None:
        """None where the teacher wrote questions on documents."""
        invocation, pins = self.invocation, self.pins.writing
        if invocation.recipe.data.generate != "answers":
            return None
        return AnswerWriting(invocation, pins, read_files(invocation, pins, self.reporter))

    @cached_property
    def _seen(self) -> set[int]:
        """The hashes of the prompts that the teacher is shown with answers, or was trained on."""
        seen = set(self._writing.shown_prompts) if self._writing else set()
        local = self.pins.writing.teacher.local
        if local and local.release:
            recipe, number = local.release
            rows = pq.read_table(
                Registry.of(self.invocation.home, recipe).folder(number) / TRAINED_ROWS
            )
            for name in {"prompt", "origin"} & {*rows.column_names}:  # Format 1 has neither.
                seen.update(rows[name].to_pylist())
        return seen


def build(job: TeacherJob, reporter: Reporter) -> Output:
    model, answering = job.pins.writing.teacher, read_answering(job.inputs.answering)
    questioning = Questioning(
        job.invocation, job.pins, job.inputs.dataset_shards, answering, reporter
    )
    asked = {suite.name: questioning.of(suite) for suite in questioning.suites}
    suites, notices = {}, []
    try:
        with Respondent(model, job.invocation, reporter) as teacher:
            teacher.require_budget(teacher.estimate(r for a in asked.values() for r in a.requests))
            for name, each in asked.items():
                if each.items:
                    suites[name] = _replies(
                        teacher, name, each, job.pins.writing.sources.answer_schema
                    )
                elif each.left_out:
                    notices.append(
                        f"{name}: the teacher is not set beside the student, because it has seen "
                        "the answer of every item."
                    )
    except XtrainError as error:  # No verdict rests on these answers, so no release waits for them.
        notices.append(
            f"The teacher is not set beside the student on every suite. {error} To ask it again: "
            f"xtrain run {job.invocation.file.name} --force {TEACHER_ANSWERS.name}"
        )
    stored = TeacherReplies(
        teacher=model.name,
        runs_here=model.local is not None,
        price=model.spec.price,
        closed_book=job.recipe.data.generate == "questions",
        suites=suites,
    )
    stored.write(job.out / TEACHER_REPLIES)
    timings = {"suites": {"__all__": {"items": {"__all__": {"seconds"}}}}}
    identity = hash_value([stored.model_dump(mode="json", exclude=timings), bool(notices)])
    return Output(identity=identity, notices=tuple(notices))


def estimate(run: Builder) -> Iterator[Share]:
    pins = run.pins.get(TEACHER_ANSWERS.name)
    if not isinstance(pins, TeacherPins):
        return
    shards, rules = run.find(DATASET_SHARDS), run.find(ANSWERING_RULES)
    answering = read_answering(rules) if rules else None
    questioning = Questioning(run.invocation, pins, shards, answering, Silence())
    is_forced = TEACHER_ANSWERS.name in run.force
    teacher = Respondent(pins.writing.teacher, run.invocation, Silence(), retry_failed=is_forced)
    for suite in questioning.suites:
        purpose = f"answers to {suite.name}"
        if not suite.path and not shards:
            note = f"at most {MOST_ITEMS} of the held-out rows that people have answered"
            yield Share("teacher", purpose, None, note, is_needed=False)
        elif requests := questioning.of(suite).requests:
            yield Share("teacher", purpose, teacher.estimate(requests), is_needed=False)


def _replies(teacher: Respondent, suite: str, asked: Asked, schema: str | None) -> SuiteReplies:
    """Under a schema they are spelt as the references are, which the student has learnt to do."""
    references = (item.reference for item in asked.items)
    spelling = SchemaRows(schema, strict=False, like=references) if schema else None
    replies = teacher.ask(asked.requests, len(asked.items), f"the teacher on {suite}")
    items = [
        TeacherReply(
            id=item.id,
            prompt=item.prompt,
            text=spelling.answer(reply.text, strict=False) if spelling else reply.text,
            failure=reply.failure,
            prompt_tokens=reply.prompt_tokens,
            completion_tokens=reply.completion_tokens,
            is_counted=reply.is_counted,
            seconds=reply.seconds,
        )
        for item, reply in zip(asked.items, replies, strict=True)
    ]
    return SuiteReplies(items=tuple(items), left_out=asked.left_out)
