"""The metrics of the stages that score."""

from contextlib import suppress
from pathlib import Path

from xtrain_dagster.base.errors import XtrainError
from xtrain_dagster.base.numbers import score_text
from xtrain_dagster.base.record import Record
from xtrain_dagster.releases.receipt import read_receipt
from xtrain_dagster.releases.release import Release
from xtrain_dagster.store.entry import Metrics, Unlisted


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


class GateMetrics(Metrics):
    verdict: str
    against_live: Unlisted[tuple[str, ...]] = ()
    tasks: dict[str, TaskFigures]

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
