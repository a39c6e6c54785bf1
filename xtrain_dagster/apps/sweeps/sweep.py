"""A search in progress. All of it is in one folder, so whoever opens that can go on with it."""

from dataclasses import dataclass
from pathlib import Path

import yaml

from xtrain_dagster.apps.sweeps.space import MOST_TRIALS, Search, with_values
from xtrain_dagster.base.errors import StageError, UsageError
from xtrain_dagster.base.files import write_atomically
from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.base.home import Home
from xtrain_dagster.core.last_used import last_entry, let_go
from xtrain_dagster.pipeline.trial import CurvePoint, Trial, Values, read_trials
from xtrain_dagster.stages.data.metrics import DatasetMetrics
from xtrain_dagster.stages.data.stages import DATASET_SHARDS, TOKEN_SHARDS
from xtrain_dagster.stages.train.history import HISTORY, History
from xtrain_dagster.stages.train.metrics import CheckpointMetrics
from xtrain_dagster.stages.train.stages import CHECKPOINT
from xtrain_dagster.store.entry import Entry

FAILURES_TO_GIVE_UP = 3
"""If the first so many trials all fail, the fault is hardly in their values."""


@dataclass(frozen=True)
class Sweep:
    home: Home
    folder: Path
    name: str
    content: object
    """The recipe that the trials vary."""
    search: Search

    def trials(self) -> list[Trial]:
        return read_trials(self.folder / "trials")

    def record_of(self, number: int) -> Path:
        return self.folder / "trials" / f"{self.name}_trial_{number}.json"

    def recipe_of(self, number: int) -> Path:
        return self.record_of(number).with_suffix(".yaml")

    def next_trial(self) -> Trial | None:
        """The one that has been begun, or a new one, or None when the search is over."""
        from xtrain_dagster.apps.sweeps.sampling import propose

        trials, search = self.trials(), self.search
        if trials and trials[-1].state == "running":
            return trials[-1]
        if len(trials) >= (search.trials or MOST_TRIALS):
            return None
        if search.seconds and sum(trial.seconds for trial in trials) >= search.seconds:
            return None
        if len(trials) >= FAILURES_TO_GIVE_UP and _all_failed(trials):
            return None
        if (values := propose(search, trials)) is None:
            return None
        trial = Trial(number=len(trials) + 1, values=values)
        write_recipe(self.recipe_of(trial.number), self.private(values))
        trial.write(self.record_of(trial.number))
        return trial

    def private(self, values: Values) -> object:
        """The recipe with these values, and with publishing and automation off."""
        silent: Values = {"publish.enabled": False, "automation": {}}
        plan = str(self.folder / "plan.json")
        return with_values(self.content, {**values, **silent, "autotune.plan_path": plan})

    def settle(self, number: int, run_id: str, seconds: float, error: str | None) -> Trial:
        """Record how the trial's run ended."""
        record = self.record_of(number)
        trial = Trial.read(record).model_copy(update={"run_id": run_id, "seconds": seconds})
        entry = None if error else last_entry(self.home, record.stem, CHECKPOINT.name)
        if entry and CheckpointMetrics.of(entry).eval_loss is not None:
            trial = self._completed(trial, entry)
        elif error and trial.pruned_because:
            trial = trial.model_copy(update={"state": "pruned"})
        else:
            error = error or "It gave no validation loss, so it cannot be ranked."
            trial = trial.model_copy(update={"state": "failed", "error": error})
        trial.write(record)
        trials = self.trials()
        for each in trials:
            if each != _best_of(trials):
                let_go(self.home, self.record_of(each.number).stem)
        return trial

    def best(self) -> Trial:
        trials = self.trials()
        if best := _best_of(trials):
            return best
        first = trials[0]
        raise StageError(
            f"None of the {len(trials)} trials ran to its end. "
            f"The first: {first.error or first.pruned_because}"
        )

    def forget_if_all_failed(self) -> None:
        """So that mending the cause and starting again tries them again."""
        if _all_failed(trials := self.trials()):
            for trial in reversed(trials):
                self.record_of(trial.number).unlink()

    def _completed(self, trial: Trial, checkpoint: Entry) -> Trial:
        made_of = checkpoint.manifest.ingredients
        basis = hash_value([made_of.inputs[TOKEN_SHARDS.name], made_of.pinned.get("the model")])
        if any(each.basis not in (None, basis) for each in self.trials()):
            raise UsageError(
                "The data or the model changed during the search, so its trials cannot be "
                "compared. Start it again."
            )
        curve = trial.curve
        # A checkpoint that the store had already was not watched.
        if (path := checkpoint.path / HISTORY).exists():
            history = History.read(path)
            curve = tuple(
                CurvePoint(step=int(each["step"]), total=history.step, loss=each["loss"])
                for each in history.validations
            )
        facts = {"loss": CheckpointMetrics.of(checkpoint).eval_loss, "curve": curve, "basis": basis}
        return trial.model_copy(update={"state": "complete", "pruned_because": None, **facts})


def require_own_validation(home: Home, recipe: str) -> Entry:
    """Gives the prepared data. A winner chosen on the gate's items would pass for that reason."""
    shards = last_entry(home, recipe, DATASET_SHARDS.name)
    if shards is None:
        raise UsageError("The prepared data has gone from the store. Start the search again.")
    if not DatasetMetrics.of(shards).eval_rows:
        raise UsageError(
            "Trials are ranked on validation rows that the gate does not score, and none is left. "
            "Raise data.eval_split, or give data.eval_path rows that are in no suite."
        )
    return shards


def write_recipe(path: Path, content: object) -> None:
    dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
    write_atomically(path, yaml.dump(content, Dumper=dumper, sort_keys=False, allow_unicode=True))


def _all_failed(trials: list[Trial]) -> bool:
    return all(trial.state == "failed" for trial in trials)


def _best_of(trials: list[Trial]) -> Trial | None:
    ranked = [(trial.loss, trial.number, trial) for trial in trials if trial.loss is not None]
    return min(ranked)[2] if ranked else None
