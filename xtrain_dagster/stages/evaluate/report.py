"""What a gate found: the whole of its report.json."""

from datetime import datetime
from typing import Literal

from pydantic import JsonValue

from xtrain_dagster.base.record import Record
from xtrain_dagster.releases.verdict import Verdict
from xtrain_dagster.stages.data.eval_sets.items import Task

Role = Literal["baseline", "live", "champion", "unquantized", "trivial"]
TITLES: dict[Role, str] = {
    "baseline": "the baseline",
    "live": "the live release",
    "champion": "the champion",
    "unquantized": "the unquantized candidate",
    "trivial": "the commonest answer",
}


class Flip(Record):
    """An item that the reference answered better."""

    id: str
    prompt: str
    reference: str
    before: str
    after: str


class Slice(Record):
    """The items with one label, or with one value in a column."""

    column: str
    value: str
    items: int
    score: float


class Collapse(Slice):
    before: float


class Confusion(Record):
    label: str
    answer: str
    items: int


class Comparison(Record):
    role: Role
    name: str
    score: float
    own_score: float | None = None
    """The candidate's on the same `items`, which leave out those that the other has trained on."""
    items: int | None = None
    delta: float
    """More is better: points for accuracies, percent for losses and perplexities."""
    interval: tuple[float, float] | None
    p_drop: float
    clear: Literal["drop", "gain"] | None
    detectable_drop: float | None
    lost: int
    gained: int
    threshold: float | None
    """None when the comparison does not count."""
    margin: float | None = None
    """A difference below it is refused, clear or not."""
    fell: bool = False
    """The task as a whole is refused."""
    collapsed: tuple[Collapse, ...] = ()
    refused: bool
    flips: tuple[Flip, ...] = ()


class TaskReport(Record):
    task: Task
    score: float | None
    """None when it is missing or not a number."""
    interval: tuple[float, float] | None = None
    comparisons: tuple[Comparison, ...] = ()
    slices: tuple[Slice, ...] = ()
    confusions: tuple[Confusion, ...] = ()

    def against(self, role: Role) -> Comparison | None:
        return next((each for each in self.comparisons if each.role == role), None)


class PastRelease(Record):
    number: int
    created_at: datetime
    scores: dict[str, float]
    """As they were then, on the items of that day."""
    standing: str = ""


class Export(Record):
    scheme: str
    bytes: int
    unquantized_bytes: int
    unquantized_dtype: str


class Report(Verdict):
    recipe: str = ""
    tasks: tuple[TaskReport, ...] = ()
    earlier: tuple[TaskReport, ...] = ()
    """What earlier releases were accepted on, where today's tasks are something else."""
    alpha: float
    """The level of each task's test."""
    notices: tuple[str, ...] = ()
    trend: tuple[PastRelease, ...] = ()
    export: Export | None = None

    def metrics(self) -> dict[str, JsonValue]:
        tasks: dict[str, JsonValue] = {}
        for each in self.tasks:
            baseline, unquantized = each.against("baseline"), each.against("unquantized")
            live = each.against("live")
            tasks[each.task.name] = {
                "score": each.score,
                "live": live.score if live else None,
                "live_delta": live.delta if live else None,
                "baseline": baseline.score if baseline else None,
                "delta": baseline.delta if baseline else None,
                "metric": each.task.metric,
                "unit": each.task.unit,
                "items": each.task.items,
                **({"unquantized": unquantized.score} if unquantized else {}),
            }
        return {"verdict": self.verdict, "against_live": [*self.against_live], "tasks": tasks}


def score_text(task: Task, score: float | None) -> str:
    if score is None:
        return "no score"
    return f"{score:.1f}" if task.unit == "points" else f"{score:.4g}"


def delta_text(task: Task, delta: float, sign: str = "+") -> str:
    return f"{delta + 0.0:{sign}.1f}{' points' if task.unit == 'points' else '%'}"


def interval_text(interval: tuple[float, float] | None) -> str:
    return f"{interval[0]:+.1f} to {interval[1]:+.1f}" if interval else "none"
