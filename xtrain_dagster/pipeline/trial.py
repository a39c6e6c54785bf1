"""One set of values, how training went with it, and stopping it when it is behind."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import JsonValue

from xtrain_dagster.base.errors import StageError
from xtrain_dagster.base.record import Record, Stored

Values = dict[str, JsonValue]
"""Recipe fields by dotted name."""

PARTS = 4
"""Trials may differ in their number of steps, so they are compared at quarters of their own."""
FEWEST_RIVALS = 2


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


@dataclass(frozen=True)
class Pruner:
    """An Invocation's `on_validation`."""

    record: Path

    def __call__(self, step: int, total: int, loss: float) -> None:
        trial = Trial.read(self.record)
        if trial.state != "running":  # Someone is running it again from the UI.
            return
        curve = [point for point in trial.curve if point.step < step]
        if math.isfinite(loss):
            curve.append(CurvePoint(step=step, total=total, loss=loss))
            behind = step < total and is_behind(curve, read_trials(self.record.parent))
            why = f"behind the median at step {step} of {total}" if behind else None
        else:
            why = f"diverged after step {step} of {total}"
        trial.model_copy(update={"curve": tuple(curve), "pruned_because": why}).write(self.record)
        if why:
            raise StageError(f"Trial {trial.number} was pruned: {why}.")


def by_quarter(curve: Iterable[CurvePoint]) -> dict[int, float]:
    """The first validation at or after the end of each quarter."""
    losses: dict[int, float] = {}
    for point in curve:
        if quarter := PARTS * point.step // point.total:
            losses.setdefault(quarter, point.loss)
    return losses


def is_behind(curve: Sequence[CurvePoint], trials: Iterable[Trial]) -> bool:
    """Whether the best so far is worse than the median of the complete trials at this point."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(pruner=optuna.pruners.MedianPruner(FEWEST_RIVALS))
    study.add_trials(
        optuna.trial.create_trial(value=each.loss, intermediate_values=by_quarter(each.curve))
        for each in trials
        if each.state == "complete"
    )
    candidate = study.ask()
    for quarter, loss in by_quarter(curve).items():
        candidate.report(loss, quarter)
    return candidate.should_prune()
