"""One set of values, and how training went with it."""

from pathlib import Path
from typing import Literal

from pydantic import JsonValue

from xtrain_dagster.base.record import Record, Stored

Values = dict[str, JsonValue]
"""Recipe fields by dotted name."""


class CurvePoint(Record):
    step: int
    total: int
    loss: float


class Trial(Stored):
    number: int
    """From 1."""
    values: Values
    state: Literal["running", "complete", "pruned", "failed"] = "running"
    curve: tuple[CurvePoint, ...] = ()
    """Its validations."""
    loss: float | None = None
    """The validation loss of the weights that a complete trial kept."""
    pruned_because: str | None = None
    error: str | None = None
    seconds: float = 0.0
    run_id: str | None = None
    basis: str | None = None
    """A hash of its tokens and its model. Trials are comparable while they agree in it."""

    @property
    def lowest(self) -> float | None:
        seen = min((point.loss for point in self.curve), default=None)
        return seen if self.loss is None else self.loss


def read_trials(folder: Path) -> list[Trial]:
    return sorted(map(Trial.read, folder.glob("*.json")), key=lambda trial: trial.number)
