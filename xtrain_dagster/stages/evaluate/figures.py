"""The metrics of the stages that score."""

from contextlib import suppress
from pathlib import Path

from xtrain_dagster.base.errors import XtrainError
from xtrain_dagster.base.numbers import score_text
from xtrain_dagster.base.record import Record
from xtrain_dagster.releases.receipt import read_receipt
from xtrain_dagster.releases.release import Release
from xtrain_dagster.store.entry import Metrics, Unlisted

QUOTED_THRESHOLD = "0.9"


class ItemMetrics(Metrics):
    items: dict[str, int]
    """By task."""


class TaskScore(Record):
    score: float | None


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


class Coverage(Record):
    answered: float
    """The share of the items whose confidence reaches the threshold."""
    right: float | None
    """The share of those that are right. None if there are none."""


class Confidence(Record):
    """Of held-out items, each under a calibration that was fitted on the others."""

    items: int
    calibration_error: float
    uncalibrated_error: float
    at: dict[str, Coverage]
    """By threshold."""

    def sentence(self) -> str:
        found, items = self.at[QUOTED_THRESHOLD], f"the {self.items:,} held-out items"
        does = f"none of {items}"
        if found.right is not None:
            answered, right = share_text(found.answered), share_text(found.right)
            does = f"{answered} of {items} and gets {right} of those right"
        return (
            f"At a confidence of {QUOTED_THRESHOLD}, it answers {does}. "
            f"The expected calibration error is {self.calibration_error:.3f}."
        )


def share_text(share: float) -> str:
    """Only all is 100%, and only none is 0%."""
    return f"{min(max(share, 0.01), 0.99) if 0 < share < 1 else share:.0%}"


class GateMetrics(Metrics):
    verdict: str
    against_live: Unlisted[tuple[str, ...]] = ()
    tasks: dict[str, TaskFigures]
    confidence: Confidence | None = None

    def headline(self) -> str:
        return self.verdict


class Export(Metrics):
    scheme: str
    bytes: int
    unquantized_bytes: int
    unquantized_dtype: str


def release_scores(release: Release, folder: Path) -> dict[str, str]:
    """As its report shows them. The units are in its receipt, which may be damaged."""
    tasks: dict[str, TaskFigures] = {}
    with suppress(XtrainError, KeyError, ValueError):
        tasks = GateMetrics.of(read_receipt(folder).stages[release.last_gate]).tasks
    return {name: score_text(tasks.get(name), score) for name, score in release.scores.items()}
