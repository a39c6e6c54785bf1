"""Which comparisons count, and how far a score may fall in each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from xtrain_dagster.recipe.evaluation import Regression
from xtrain_dagster.stages.data.eval_sets.items import Task
from xtrain_dagster.stages.evaluate.report import Role

LEVEL = 0.01
MARGIN = 2.5
"""In points. A drop from the live release of more than this is refused, clear or not."""
MARGIN_NATS = -math.log(1 - MARGIN / 100)
"""The like for a loss: each right token has become that many percent less likely."""
USUAL_THRESHOLD = Regression().threshold_pct


@dataclass(frozen=True)
class Rules:
    tasks: Sequence[Task]
    """Today's, and those of earlier releases."""
    regression: Regression
    quantize_threshold: float = 0.0

    def counts(self, task: Task) -> bool:
        return self._own(task) != "report_only"

    @property
    def gated(self) -> list[Task]:
        """Of today's."""
        return [task for task in self.tasks if task.basis == "today" and self.counts(task)]

    @property
    def alpha(self) -> float:
        return LEVEL / max(1, len(self.gated))

    def applies(self, task: Task, role: Role) -> bool:
        return task.basis in ("today", role) or (task.basis, role) == ("trained", "live")

    def threshold(self, task: Task, role: Role) -> float | None:
        """None where the comparison is only reported."""
        own = self._own(task)
        if own == "report_only":
            return None
        if role == "trivial":  # It must be beaten, unless the recipe itself allows a loss.
            allowed = self.regression.threshold_pct if own is None else float(own)
            return allowed if allowed < USUAL_THRESHOLD else 0.0
        if role == "unquantized" and task.source == "validation" and len(self.gated) > 1:
            return None  # Rounding moves a loss near 0 by many percent, and changes no answer.
        if own is not None:
            return float(own)
        if role == "baseline":
            return self.regression.threshold_pct
        is_release = role != "unquantized"
        return self.regression.release_threshold_pct if is_release else self.quantize_threshold

    def margin(self, task: Task, threshold: float, before: float) -> float:
        """In the unit of a difference from the score `before`. A lower threshold holds."""
        if task.unit == "loss" and task.source != "harness":
            return min(-100 * MARGIN_NATS / max(before, 1e-12), threshold)
        return min(-MARGIN, threshold)

    def _own(self, task: Task) -> float | str | None:
        return self.regression.per_task.get(task.of or task.name)
