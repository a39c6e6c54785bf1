"""The weights of a run that has ended, kept so that a failed export repeats no training."""

from contextlib import suppress
from pathlib import Path

import torch

from xtrain_dagster.base.errors import StageError
from xtrain_dagster.stages.train.group import ALONE
from xtrain_dagster.stages.train.history import History
from xtrain_dagster.stages.train.objectives.objective import Setup
from xtrain_dagster.stages.train.state import Saver, drop_unfinished, load_state, saved_states
from xtrain_dagster.telemetry.recorder import Recorder

TRAINED = "trained"
"""Within the run's state: one more state, without the optimizer's."""


def prepare_state(state: Path) -> None:
    (state / TRAINED).mkdir(parents=True, exist_ok=True)
    for folder in (state, state / TRAINED):
        drop_unfinished(folder)


def was_begun(state: Path) -> bool:
    return bool(saved_states(state) or saved_states(state / TRAINED))


def save_trained(setup: Setup, history: History) -> None:
    learner, folder = setup.path.learner, setup.state / TRAINED
    group, sharded = learner.group, learner.spread.shards is not None
    if sharded or group.leads:
        weights = {name: weight.detach() for name, weight in learner.held.items()}
        state = {"history": history.model_dump_json(), "weights": weights}
        saver = Saver(folder, lambda *_: None, group if sharded else ALONE)
        with suppress(StageError):  # The export is smaller, and may still fit on the disk.
            saver.save(history.step, state, in_background=False)
    group.wait()
    if group.leads and saved_states(folder):
        for paths in saved_states(setup.state):
            for path in paths:
                path.unlink()


def load_trained(setup: Setup, telemetry: Recorder) -> History | None:
    """If an earlier attempt trained to the end, give the model its weights."""
    learner, log = setup.path.learner, setup.reporter.log
    sharded = learner.spread.shards is not None
    if not (saved := load_state(setup.state / TRAINED, log, learner.group, sharded=sharded)):
        return None
    with torch.no_grad():
        for name, weight in learner.held.items():
            weight.copy_(saved["weights"][name])
    history = History.model_validate_json(saved["history"])
    log(f"Resuming after step {history.step} of {setup.steps.total}.")
    telemetry.train_start(history.step)
    telemetry.train_end()
    return history
