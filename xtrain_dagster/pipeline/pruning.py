"""Stopping a trial that is behind. It happens inside the trainer, so no step is spent waiting."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from xtrain_dagster.base.errors import StageError
from xtrain_dagster.pipeline.trial import CurvePoint, Trial, read_trials

PARTS = 4
"""Trials may differ in their number of steps, so they are compared at quarters of their own."""
FEWEST_RIVALS = 2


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
