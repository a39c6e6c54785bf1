"""Materialising a recipe's assets in this process, in the instance that the UI shows."""

import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path

import dagster as dg
from filelock import FileLock

from xtrain_dagster.assets.assembly import build_definitions
from xtrain_dagster.assets.predictions import PREDICTIONS
from xtrain_dagster.base.errors import UsageError, as_expected, is_disk_full
from xtrain_dagster.base.files import write_atomically
from xtrain_dagster.base.home import Home, recipes_folder
from xtrain_dagster.launching.instance import open_instance
from xtrain_dagster.launching.outcome import Outcome, OutcomeRecorder
from xtrain_dagster.pipeline.automation.attempt import Attempts
from xtrain_dagster.pipeline.automation.due import wants_full_retrain
from xtrain_dagster.pipeline.graph import STAGES
from xtrain_dagster.pipeline.upkeep.room import require_history_room
from xtrain_dagster.recipe.catalog import ADHOC, find_recipe, is_listed, name_of, recipe_paths
from xtrain_dagster.recipe.load import load_recipe
from xtrain_dagster.recipe.overrides import refuse_secrets
from xtrain_dagster.recipe.schema import Recipe
from xtrain_dagster.releases.registry import Registry
from xtrain_dagster.resources.run_history import holding, job_name, reap_killed_runs
from xtrain_dagster.resources.run_options import COMMAND_TAG
from xtrain_dagster.stages.evaluate.stages import EVAL_REPORT

QUIET_LOGGERS = {"console": {"config": {"log_level": "CRITICAL"}}}


def run(
    recipe: str | Path,
    *,
    to: str | None = None,
    only: Sequence[str] = (),
    overrides: Mapping[str, object] | None = None,
    force: Sequence[str] = (),
    send: bool = False,
    allow_code_execution: bool = False,
    override_reason: str | None = None,
    accept_data: bool = False,
    accept_test: str | None = None,
    local_only: bool = False,
    copy_of: Path | None = None,
    trial: Path | None = None,
    recorder: OutcomeRecorder | None = None,
    resources: Mapping[str, object] | None = None,
) -> Outcome:
    """Run a recipe, given as a path or as a name in the recipes folder.

    An invalid recipe raises UsageError. Whatever goes wrong once the run has begun is in the
    outcome's `error` and `exit_code`. A refused warm start is followed by a full retrain.
    """
    home, folder = Home.from_environment(), recipes_folder()
    recorder = recorder or OutcomeRecorder()
    path = find_recipe(str(recipe), folder)
    file = load_recipe(path, overrides)
    refuse_secrets(overrides or {})
    selected = select_stages(file.recipe, to, only, force)
    if accept_test is not None and (not accept_test.strip() or EVAL_REPORT.name not in selected):
        raise UsageError(
            f"--accept-test needs a reason, and a run that includes {EVAL_REPORT.name}."
        )
    if not (listed := is_listed(path, folder)):
        _require_own_name(path, home, folder)
    group = file.name if listed else ADHOC
    definitions = build_definitions(
        [file] if listed else [],
        home,
        adhoc=not listed,
        unlisted=None if listed else file,
        resources={"monitor": recorder, **(resources or {})},
    )
    launchpad = {
        "overrides": dict(overrides or {}),
        "force": list(force),
        "send": send,
        "allow_code_execution": allow_code_execution,
        "override_reason": override_reason,
        "accept_data": accept_data,
        "accept_test": accept_test,
        "local_only": local_only,
        "copy_of": copy_of and str(copy_of),
        "trial": trial and str(trial),
    }
    predicts = file.recipe.predict and not (to or only or copy_of or trial)
    steps = [*selected, PREDICTIONS] if predicts else selected
    assets = [dg.AssetKey([group, name]) for name in steps]
    # The group `adhoc` has the optional stages too, which this recipe may lack.
    in_group = STAGES.assets_of(file.recipe) if listed else STAGES.assets
    is_whole = len(steps) == len(in_group) + bool(file.recipe.predict)

    def execute(instance: dg.DagsterInstance) -> Outcome:
        run_id = str(uuid.uuid4())
        try:
            with holding(home, run_id, whole=True):
                result = definitions.resolve_job_def(job_name(group)).execute_in_process(
                    run_config=run_config(launchpad),
                    instance=instance,
                    tags={COMMAND_TAG: "true"},
                    partition_key=None if listed else file.name,
                    asset_selection=None if is_whole else assets,
                    raise_on_error=False,
                    run_id=run_id,
                )
        except Exception as error:
            if not is_disk_full(error):
                raise
            recorder.failed(recorder.running, as_expected(error))
            return recorder.outcome(file.name, run_id, steps, success=False)
        return recorder.outcome(file.name, run_id, steps, success=result.success)

    require_history_room(home)
    with open_instance(home) as instance:
        reap_killed_runs(instance, home)
        if not listed:
            add_adhoc_recipe(instance, home, file.path)
        outcome, last = execute(instance), Attempts(home, file.name).read(whole=False)
        trains = any(STAGES[name].trains for name in selected)
        if trains and last and last.run_id == outcome.run_id and wants_full_retrain(last):
            recorder.log("warm start", f"{outcome.error}\nRetraining in full.")
            recorder.clear()
            # What was to be accepted has been. Nobody has seen what the first run set aside.
            launchpad |= {"force": [], "accept_data": False}
            outcome = execute(instance)
    return outcome


def run_config(launchpad: Mapping[str, object]) -> dict[str, object]:
    return {"resources": {"launchpad": {"config": dict(launchpad)}}, "loggers": QUIET_LOGGERS}


def add_adhoc_recipe(instance: dg.DagsterInstance, home: Home, recipe: Path) -> None:
    """Make a recipe from outside the recipes folder known to `adhoc/`."""
    name = name_of(recipe)
    write_atomically(home.path_note(name), str(recipe))
    add_partition(instance, home, ADHOC, name)


def add_partition(instance: dg.DagsterInstance, home: Home, partitions: str, key: str) -> None:
    # Dagster looks and then inserts, so of two commands that add one key, one would fail.
    with FileLock(home.locks / "partitions.lock"):
        instance.add_dynamic_partitions(partitions, [key])


def _require_own_name(recipe: Path, home: Home, folder: Path) -> None:
    """Releases go by name, so an experiment on a copy could replace the original's live model."""
    name = name_of(recipe)
    namesakes = [
        path for path in recipe_paths(folder) if name_of(path) == name and not path.samefile(recipe)
    ]
    if namesakes and Registry.of(home, name).live_number() and not home.path_note(name).exists():
        raise UsageError(
            f"{recipe} would share the releases of {namesakes[0]}. Rename it, or change that "
            "recipe for one run with --set."
        )


def select_stages(
    recipe: Recipe, to: str | None, only: Sequence[str], force: Sequence[str]
) -> list[str]:
    STAGES.check_names([*filter(None, [to]), *only])
    STAGES.check_names(force, internal_too=True)
    if to and only:
        raise UsageError("Give --to or --only, not both.")
    wanted = only or [stage.name for stage in STAGES.lineage([to or STAGES.last.name])]
    selected = [stage.name for stage in STAGES.assets_of(recipe) if stage.name in wanted]
    for name in filter(None, [to, *only]):
        if name not in selected:
            raise UsageError(f"This recipe has no {name}, because {STAGES[name].skip(recipe)}")
    included = set(STAGES.with_checks(selected))
    for name in selected:
        needed = STAGES.needs(STAGES[name], awaited=False)
        included.update(each for each in needed if STAGES[each].internal)
    if unselected := [name for name in force if name not in included]:
        raise UsageError(f"--force {unselected[0]}: this run does not include that stage.")
    return selected
