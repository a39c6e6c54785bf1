"""The metrics of the stages that score."""

import json
from contextlib import suppress
from pathlib import Path

from pydantic import Field

from xtrain_dagster.base.errors import XtrainError
from xtrain_dagster.base.numbers import interval_text, score_text
from xtrain_dagster.base.record import Record
from xtrain_dagster.releases.receipt import read_receipt
from xtrain_dagster.releases.release import Release
from xtrain_dagster.releases.verdict import REPORT
from xtrain_dagster.stages.evaluate.shadow_figures import ShadowFigures
from xtrain_dagster.store.entry import Metrics, Unlisted

QUOTED_THRESHOLD = "0.9"


class ItemMetrics(Metrics):
    items: dict[str, int]
    """By task."""


class TaskScore(Record):
    score: float | None
    agreement_with: str | None = Field(default=None, exclude_if=lambda name: name is None)
    """The teacher that wrote the references. The score is then agreement, and no accuracy."""

    def title(self, name: str) -> str:
        return f"{name} (agreement with {self.agreement_with})" if self.agreement_with else name


class BaselineMetrics(Metrics):
    tasks: dict[str, TaskScore]


class TaskFigures(TaskScore):
    live: float | None = None
    live_delta: float | None = None
    baseline: float | None
    delta: float | None
    metric: str
    unit: str
    items: int
    unquantized: float | None = None
    judge: str | None = Field(default=None, exclude_if=lambda name: name is None)
    """The model that marked the answers."""


class Coverage(Record):
    answered: float
    """The share of the items whose confidence reaches the threshold."""
    right: float | None
    """The share of those that are right. None if there are none."""


class Confidence(Record):
    """Of held-out items but feedback's, each under a calibration that was fitted on the others."""

    items: int
    calibration_error: float
    uncalibrated_error: float
    at: dict[str, Coverage]
    """By threshold."""
    agreement_with: str | None = Field(default=None, exclude_if=lambda name: name is None)
    """The teacher that wrote the references. What is `right` then only agrees with it."""

    def sentence(self) -> str:
        found, items = self.at[QUOTED_THRESHOLD], f"the {self.items:,} held-out items"
        does = f"none of {items}"
        if found.right is not None:
            answered, right = share_text(found.answered), share_text(found.right)
            result = f"gets {right} of those right"
            if self.agreement_with:
                result = f"agrees with {self.agreement_with} on {right} of those"
            does = f"{answered} of {items} and {result}"
        return (
            f"At a confidence of {QUOTED_THRESHOLD}, it answers {does}. "
            f"The expected calibration error is {self.calibration_error:.3f}."
        )


def share_text(share: float) -> str:
    """Only all is 100%, and only none is 0%."""
    return f"{min(max(share, 0.01), 0.99) if 0 < share < 1 else share:.0%}"


class Side(Record):
    """The teacher or the student. What is None is not known."""

    score: float
    seconds_per_answer: float | None
    prompt_tokens_per_1000: float | None = None
    reply_tokens_per_1000: float | None = None
    cost_per_1000: float | None = None
    """By `teacher.price`."""
    device: str | None = None
    """Where it was timed. None for an endpoint."""


class SideBySide(Record):
    """The teacher and the student on the same items, none of whose references a teacher wrote."""

    teacher_name: str
    items: int
    teacher: Side
    student: Side
    delta: float
    """The student's score less the teacher's."""
    interval: tuple[float, float] | None
    timed_items: int
    """Those that the student's speed was measured on."""
    teacher_failures: dict[str, int] = {}
    """By cause, the replies that could not be used. They count as wrong."""
    left_out: int = 0
    """Items whose answers the teacher had seen."""
    closed_book: bool = False

    def sentence(self, task: str) -> str:
        return (
            f"{task}: the student scores {self.student.score:.1f} and its teacher "
            f"({self.teacher_name}) {self.teacher.score:.1f} on the same {self.items:,} items, a "
            f"difference of {self.delta + 0.0:+.1f} points (95% interval "
            f"{interval_text(self.interval)})."
        )

    def pace(self) -> str:
        student, teacher = (_seconds(side) for side in (self.student, self.teacher))
        return f"An answer takes the student {student}, and the teacher {teacher}."


def _seconds(side: Side) -> str:
    return (
        "an unknown time" if side.seconds_per_answer is None else time_text(side.seconds_per_answer)
    )


def time_text(seconds: float) -> str:
    return f"{seconds:,.1f} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"


class GateMetrics(Metrics):
    verdict: str
    against_live: Unlisted[tuple[str, ...]] = ()
    tasks: dict[str, TaskFigures]
    confidence: Confidence | None = None
    side_by_side: Unlisted[dict[str, SideBySide]] = {}
    """By task."""
    shadow: Unlisted[ShadowFigures | None] = None

    def headline(self) -> str:
        return self.verdict

    def sentences(self) -> list[str]:
        """What a run's summary says of the teacher, the judge and shadowing."""
        said = [f"{each.sentence(name)} {each.pace()}" for name, each in self.side_by_side.items()]
        judged = {name: task.judge for name, task in self.tasks.items() if task.judge}
        said += [f"{name} was marked by the judge {judge}." for name, judge in judged.items()]
        return said + (self.shadow.lines() if self.shadow else [])


class Export(Metrics):
    scheme: str
    bytes: int
    unquantized_bytes: int
    unquantized_dtype: str


def shadow_lines(release: Release, folder: Path) -> list[str]:
    """Of the weights that it serves."""
    try:
        report = json.loads((folder / "reports" / release.last_gate / REPORT).read_bytes())
        return ShadowFigures.model_validate(report["shadow"]).lines()
    except (OSError, KeyError, ValueError):
        return []


def release_scores(release: Release, folder: Path) -> dict[str, str]:
    """As its report shows them. The units are in its receipt, which may be damaged."""
    tasks: dict[str, TaskFigures] = {}
    with suppress(XtrainError, KeyError, ValueError):
        tasks = GateMetrics.of(read_receipt(folder).stages[release.last_gate]).tasks
    texts = {name: score_text(tasks.get(name), score) for name, score in release.scores.items()}
    return {
        name: tasks[name].title(text) if name in tasks else text for name, text in texts.items()
    }
