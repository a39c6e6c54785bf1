"""Running a recipe's search in this process, one Dagster run for each trial."""

import time
from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

from filelock import FileLock

from xtrain_dagster.apps.sweeps.results import Results, describe, write_results
from xtrain_dagster.apps.sweeps.space import Search, fit, with_values
from xtrain_dagster.apps.sweeps.sweep import Sweep, require_own_validation, write_recipe
from xtrain_dagster.base.errors import StageError, UsageError, error_for
from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.base.home import Home
from xtrain_dagster.core.model_names import pin_model
from xtrain_dagster.launching.outcome import OutcomeRecorder
from xtrain_dagster.launching.run import run
from xtrain_dagster.pipeline.trial import Values
from xtrain_dagster.recipe.inputs import INPUT_PATHS, texts_in
from xtrain_dagster.recipe.load import RecipeFile
from xtrain_dagster.resources.gpu import RocmGpu
from xtrain_dagster.resources.site import gpu_resource
from xtrain_dagster.stages.data.sources.feedback_counts import feedback_sources
from xtrain_dagster.stages.data.stages import DATASET_SHARDS
from xtrain_dagster.stages.train.stages import CHECKPOINT
from xtrain_dagster.store.store import Store


def run_sweep(
    file: RecipeFile,
    search: Search,
    recorder: OutcomeRecorder,
    resources: Mapping[str, object] | None = None,
) -> Results:
    """Go on with the search that this recipe, data and space have, or begin it."""
    # Or else the data would be prepared, and then each trial would fail in turn.
    if isinstance(gpu := (resources or {}).get("gpu", gpu_resource()), RocmGpu):
        gpu.check(file.recipe, gpu.device_for(file.recipe))
    home = Home.from_environment()
    content = file.recipe.model_dump(mode="json", exclude_unset=True)
    search = fit(search, content, "the search")
    launch = partial(
        run,
        local_only=True,
        accept_data=True,  # A trial releases nothing. The best recipe's own run checks the data.
        copy_of=file.path,
        recorder=recorder,
        resources=resources,
    )
    asked = hash_value([content, search.method, search.seed, search.model_dump(include={"space"})])
    # A trial has another name, and all trials must have the same rows while feedback arrives.
    logs = {_feedback_field(field): served for field, _, served in feedback_sources(file, home)}
    varied = with_values(content, {field: f"{s.name}@{s.last()}" for field, s in logs.items()})
    prepared = Sweep(home, home.root / "sweeps", f"{file.name}_{asked[:8]}_data", varied, search)
    with _alone(home, prepared.name):
        write_recipe(path := prepared.folder / f"{prepared.name}.yaml", prepared.private({}))
        if not (outcome := launch(path, to=DATASET_SHARDS.name)).ok:
            raise error_for(outcome.exit_code, outcome.error or "")
        rows, model = require_own_validation(home, prepared.name), file.recipe.model
        weights = pin_model(model.name, model.revision, "model.name", file, home, Store(home.store))
        # With other rows or another model, the trials so far would say nothing.
        basis = [rows.identity, weights.identity]
        name = f"{file.name}_{hash_value([asked, search.prune, basis])[:8]}"
        sweep = Sweep(home, home.root / "sweeps" / name, name, varied, search)
        sweep.forget_if_all_failed()
        if ended := [trial for trial in sweep.trials() if trial.state != "running"]:
            recorder.log("sweep", f"Going on after trial {len(ended)}, in {sweep.folder}")
        while trial := sweep.next_trial():
            recorder.clear()
            recorder.log("sweep", describe(trial))
            number, began = trial.number, time.monotonic()
            record = sweep.record_of(number) if search.prune else None
            outcome = launch(sweep.recipe_of(number), to=CHECKPOINT.name, trial=record)
            if recorder.interrupted:
                raise StageError("The sweep was interrupted. Run it again to go on from here.")
            trial = sweep.settle(number, outcome.run_id, time.monotonic() - began, outcome.error)
            recorder.log("sweep", describe(trial))
        return write_results(sweep, sweep.folder, with_values(content, _anchored(file, home)))


def _alone(home: Home, name: str) -> AbstractContextManager[object]:
    try:
        return FileLock(home.locks / f"sweep-{name}.lock").acquire(blocking=False)
    except TimeoutError:
        raise UsageError("This sweep is running already, in another process.") from None


def _feedback_field(source: str) -> str:
    return f"{source.replace('[', '.').removesuffix(']')}.feedback_of"


def _anchored(file: RecipeFile, home: Home) -> Values:
    """The recipe's inputs in full, so that a copy in another folder finds the same ones."""
    sources = feedback_sources(file, home)
    anchored: Values = {_feedback_field(f): spec.feedback_of or file.name for f, spec, _ in sources}
    for field, path in texts_in(file.recipe, INPUT_PATHS):
        if Path(path).expanduser().is_absolute():
            continue
        if (found := file.resolve(path)).exists() or any(file.path.parent.glob(path)):
            anchored[field] = str(found)
    return anchored
