"""One model's scores on one task, item by item."""

import math
from collections.abc import Sequence
from typing import Self

from pydantic import ConfigDict, Field

from xtrain_dagster.base.record import Record, Stored
from xtrain_dagster.stages.data.eval_sets.items import Task

SCORES = "scores.json"


class TaskScores(Record):
    """The score is the sum of the values over the sum of the weights."""

    model_config = ConfigDict(ser_json_inf_nan="strings")

    fingerprint: str
    """The task's, when it was scored."""
    values: tuple[float, ...]
    """Points times the weight; for a loss, an item's negative log-probability."""
    weights: tuple[float, ...]
    """An item's share of a group's score; for a loss, its tokens, words or bytes."""
    answers: tuple[str, ...] = ()
    """Empty for a loss, and for a metric that scores no single item."""
    probabilities: tuple[float, ...] = ()
    """Where the answers were held to labels, each one's among them. Not calibrated."""
    reasons: tuple[str, ...] = Field(default=(), exclude_if=lambda reasons: not reasons)
    """Where a judge marked the answers, why it gave each mark."""
    ids: tuple[str, ...] = Field(default=(), exclude_if=lambda ids: not ids)
    """Beside `reasons`, the items' ids, by which erasing a row finds what was said of it."""
    cut_prompts: int = 0
    """Requests that lost their beginning to the model's context length."""

    @classmethod
    def of_marks(cls, task: Task, points: Sequence[float], answers: tuple[str, ...] = ()) -> Self:
        """Every item counts the same."""
        values, weights = tuple(points), (1.0,) * len(points)
        return cls(fingerprint=task.fingerprint, values=values, weights=weights, answers=answers)

    @classmethod
    def not_a_number(cls, task: Task) -> Self:
        return cls.of_marks(task, [math.nan])

    @property
    def is_finite(self) -> bool:
        return all(map(math.isfinite, self.values)) and sum(self.weights) > 0

    def only(self, positions: Sequence[int]) -> Self:
        def some(values: Sequence[object]) -> tuple[object, ...]:
            return tuple(values[n] for n in positions) if values else ()

        names = ("values", "weights", "answers", "probabilities", "reasons", "ids")
        fields = {name: some(getattr(self, name)) for name in names}
        return self.model_copy(update=fields)

    def score(self, task: Task) -> float | None:
        return in_unit(task, sum(self.values) / sum(self.weights)) if self.is_finite else None


class ModelScores(Stored):
    FORMAT = 3
    model_config = ConfigDict(ser_json_inf_nan="strings")

    weights: str
    tasks: dict[str, TaskScores]


def in_unit(task: Task, mean: float) -> float:
    return math.exp(min(mean, 700)) if task.unit == "perplexity" else mean
