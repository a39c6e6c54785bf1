"""What a gate found: the whole of its report.json."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from xtrain_dagster.base.record import Record
from xtrain_dagster.releases.verdict import Verdict
from xtrain_dagster.stages.data.eval_sets.items import Task
from xtrain_dagster.stages.evaluate.figures import (
    Confidence,
    Export,
    GateMetrics,
    SideBySide,
    TaskFigures,
)
from xtrain_dagster.stages.evaluate.judging.results import SuiteResult
from xtrain_dagster.stages.evaluate.shadow_figures import Shadow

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
    reasons: tuple[str, ...] = Field(default=(), exclude_if=lambda reasons: not reasons)
    """A judge's, for the two answers."""


class Slice(Record):
    """The items with one label or one value in a column, or one field of their answers."""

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


class OnOthers(Record):
    """A comparison on those of its items that did not come as feedback. It refuses nothing."""

    items: int
    score: float
    own_score: float
    delta: float


class WithoutFeedback(Record):
    left_out: tuple[int, ...]
    """The positions of the items that came as feedback."""
    score: float | None
    """None if there are no others."""
    slices: tuple[Slice, ...]


class Comparison(Record):
    role: Role
    name: str
    score: float
    own_score: float | None = None
    """The candidate's on the same `items`, which leave out those that the other has trained on."""
    items: int | None = None
    delta: float
    """More is better: percent for losses and perplexities, points for other scores."""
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
    fields: tuple[Slice, ...] = ()
    """Its scores on the fields of JSON answers, on the same `items`."""
    without_feedback: OnOthers | None = Field(default=None, exclude_if=lambda rest: rest is None)


class TaskReport(Record):
    task: Task
    score: float | None
    """None when it is missing or not a number."""
    interval: tuple[float, float] | None = None
    comparisons: tuple[Comparison, ...] = ()
    slices: tuple[Slice, ...] = ()
    confusions: tuple[Confusion, ...] = ()
    fields: tuple[Slice, ...] = ()
    without_feedback: WithoutFeedback | None = Field(
        default=None, exclude_if=lambda rest: rest is None
    )

    def against(self, role: Role) -> Comparison | None:
        return next((each for each in self.comparisons if each.role == role), None)

    def figures(self, judge: str | None = None) -> TaskFigures:
        baseline, live = self.against("baseline"), self.against("live")
        figures = TaskFigures(
            score=self.score,
            agreement_with=self.task.agreement_with,
            live=live.score if live else None,
            live_delta=live.delta if live else None,
            baseline=baseline.score if baseline else None,
            delta=baseline.delta if baseline else None,
            metric=self.task.metric,
            unit=self.task.unit,
            items=self.task.items,
            judge=judge,
        )
        if unquantized := self.against("unquantized"):
            return figures.model_copy(update={"unquantized": unquantized.score})
        return figures


class JudgedAnswer(Record):
    id: str
    prompt: str
    reference: str
    answer: str
    is_right: bool
    reason: str


class JudgedSample(Record):
    wrong: int
    right: int
    items: tuple[JudgedAnswer, ...]
    """Some of each."""


class Judging(Record):
    judge: str
    tested: tuple[SuiteResult, ...]
    """How the judge did on its own test."""
    samples: dict[str, JudgedSample]
    """Of the candidate's answers, by task."""


class PastRelease(Record):
    number: int
    created_at: datetime
    scores: dict[str, float]
    """As they were then, on the items of that day."""
    agreements: tuple[str, ...] = Field(default=(), exclude_if=lambda tasks: not tasks)
    """The tasks whose score was agreement with a teacher."""
    standing: str = ""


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
    confidence: Confidence | None = None
    """Where the answers are labels, and some were held out."""
    side_by_side: dict[str, SideBySide] = {}
    """The teacher and the student, by task."""
    judging: Judging | None = None
    shadow: Shadow | None = Field(default=None, exclude_if=lambda shadow: shadow is None)

    @property
    def all_tasks(self) -> tuple[TaskReport, ...]:
        return (*self.tasks, *self.earlier)

    def judge_of(self, task: Task) -> str | None:
        return self.judging.judge if self.judging and task.metric == "judge" else None

    def metrics(self) -> GateMetrics:
        tasks = {each.task.name: each.figures(self.judge_of(each.task)) for each in self.tasks}
        metrics = GateMetrics(verdict=self.verdict, against_live=self.against_live, tasks=tasks)
        optional = {
            "confidence": self.confidence,
            "side_by_side": self.side_by_side,
            "shadow": self.shadow and self.shadow.figures(),
        }
        return metrics.model_copy(update={name: each for name, each in optional.items() if each})
