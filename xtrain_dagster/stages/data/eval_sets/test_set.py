"""A task with its items and all that decides their marks, so that it can be asked again later."""

from collections.abc import Iterable, Sequence
from typing import Self

from pydantic import Field

from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.base.record import Record
from xtrain_dagster.recipe.evaluation import JUDGED, Harness
from xtrain_dagster.recipe.user_code import UserCode
from xtrain_dagster.stages.data.eval_sets.items import Item, Task, teachers_of
from xtrain_dagster.stages.data.row import Message

TEXT_METRICS = ("exact_match", "contains", "json_match")


class Marking(Record):
    max_new_tokens: int | None = None
    metric_sha256: str | None = None
    """Of its code, where the metric is the user's function; or of its rubric."""
    rubric: str | None = Field(default=None, exclude_if=lambda rubric: rubric is None)
    harness: Harness | None = None
    """For an lm-eval task, the settings that choose its items."""


class TestSet(Record):
    task: Task
    items: tuple[Item, ...]
    """A release keeps none for an lm-eval task, but their `digest`."""
    marking: Marking
    metric_code: UserCode | None = None
    digest: str | None = None
    erased: int = 0
    """The items that it had and that have been excluded since."""

    @property
    def is_judged(self) -> bool:
        return self.task.source == "suite" and self.task.metric == JUDGED

    def with_items(self, items: Iterable[Item]) -> Self:
        items = tuple(items)
        fingerprint = fingerprint_of(items, self.task.metric, self.marking.metric_sha256)
        teachers = teachers_of(items)
        test = self.with_task(items=len(items), fingerprint=fingerprint, agreement_with=teachers)
        return test.model_copy(update={"items": items})

    def with_task(self, **changes: object) -> Self:
        return self.model_copy(update={"task": self.task.model_copy(update=changes)})

    def with_system_prompt(self, old: str | None, new: str | None) -> Self:
        """As a model with another system prompt is asked it. A row's own prompt stays."""
        if old == new or self.task.source == "harness":
            return self
        return self.with_items(with_system_prompt(item, old, new) for item in self.items)

    def marks_like(self, other: "TestSet") -> bool:
        """Whether an item gets the same mark in both, with the same meaning."""
        is_own = "harness" not in (self.task.source, other.task.source)
        # Agreement with a teacher is never added to a score on people's answers.
        ours, theirs = (
            (each.task.metric, each.marking, bool(each.task.agreement_with))
            for each in (self, other)
        )
        return is_own and ours == theirs

    def covers(self, other: "TestSet") -> bool:
        """Whether comparing two models on this shows all that comparing them on `other` would."""
        if self.task.source == "harness":
            ours, theirs = (
                (each.digest, each.task.metric, each.task.fewshot, each.marking.max_new_tokens)
                for each in (self, other)
            )
            return ours == theirs
        if not self.marks_like(other) or (other.task.labelled and not self.task.labelled):
            return False
        slices = {item.content: item.slices.items() for item in self.items}
        return slices.keys() == {item.content for item in other.items} and all(
            item.slices.items() <= slices[item.content] for item in other.items
        )


def has_labels(metric: str, items: Sequence[Item], *, declared: bool) -> bool:
    """`declared` is `data.labels`. Without it, answers that keep recurring are labels too."""
    if metric == JUDGED:
        referenced = [item for item in items if item.label]
        return bool(referenced) and (declared or answers_recur(referenced))
    return metric in TEXT_METRICS and (declared or answers_recur(items))


def answers_recur(items: Sequence[Item]) -> bool:
    return 2 * len({item.reference for item in items}) <= len(items)


def fingerprint_of(items: Iterable[Item], *marking: str | None) -> str:
    return hash_value([[item.content for item in items], marking])


def digest_of(items: Iterable[Item]) -> str:
    """Unlike an lm-eval task's fingerprint, it outlasts an upgrade of lm-eval."""
    return hash_value([item.text for item in items])


def system_prompt_of(turns: Sequence[Message]) -> str | None:
    return turns[0]["content"] if turns and turns[0]["role"] == "system" else None


def with_system_prompt(item: Item, old: str | None, new: str | None) -> Item:
    turns = item.messages
    if turns and turns[0] == {"role": "system", "content": old}:
        turns = turns[1:]
    if new and turns and turns[0]["role"] != "system":
        turns = ({"role": "system", "content": new}, *turns)
    return item.model_copy(update={"messages": turns})
