"""The options of one Dagster run, and the recipes that it has frozen."""

import logging
import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import dagster as dg
from pydantic import Field, PrivateAttr

from xtrain_dagster.base.errors import as_expected
from xtrain_dagster.base.numbers import file_size_text
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.pipeline.automation.attempt import Attempts, StartedBy
from xtrain_dagster.pipeline.automation.recipe_run import RecipeRun
from xtrain_dagster.pipeline.graph import STAGES
from xtrain_dagster.pipeline.pruning import Pruner
from xtrain_dagster.pipeline.quarantine import READERS
from xtrain_dagster.pipeline.run import Run
from xtrain_dagster.pipeline.upkeep.gc import collect_garbage
from xtrain_dagster.pipeline.upkeep.holds import place_hold
from xtrain_dagster.recipe.load import RecipeFile, load_recipe, recipe_name
from xtrain_dagster.resources.gpu import RocmGpu
from xtrain_dagster.resources.run_history import forget_runs, holding, job_name
from xtrain_dagster.resources.store import StoreResource
from xtrain_dagster.stages.data.stages import TOKEN_SHARDS
from xtrain_dagster.stages.train.sampling.checks import sampling_notices
from xtrain_dagster.traffic.expiry import expire_unattended

COMMAND_TAG = "xtrain/command"
JOB_TAG = "xtrain/job"
DEVICE_TAG = "xtrain/device"


class RunOptions(dg.ConfigurableResource["RunOptions"]):
    """Changes to the recipe for this run only."""

    overrides: dict[str, Any] = Field(
        default={}, description="Recipe fields by dotted name, as in `train.optimizer.lr: 0.0002`."
    )
    force: list[str] = Field(default=[], description="Stages to build even if they are stored.")
    send: bool = Field(default=False, description="Contact the recipe's remote destinations.")
    allow_code_execution: bool = Field(
        default=False, description="Let evaluation tasks run code that the model writes."
    )
    override_reason: str | None = Field(
        default=None,
        description="Publish weights that an earlier run's gate refused. The receipt records it.",
    )
    accept_data: bool = Field(
        default=False,
        description="Accept for good the data that a run stopped at, or else what is set aside.",
    )
    accept_test: str | None = Field(
        default=None,
        description="Why today's test replaces what the live release was accepted on.",
    )
    local_only: bool = Field(default=False, description="Send nothing, even with XTRAIN_SEND=1.")
    copy_of: str | None = Field(
        default=None, description="For a copy of a recipe, the file that its paths are relative to."
    )
    trial: str | None = Field(
        default=None, description="For a search's trial, its record. The search may prune the run."
    )

    _recipe_runs: dict[Path, RecipeRun] = PrivateAttr(default_factory=dict)
    _stopped: set[Path] = PrivateAttr(default_factory=set)
    _run_lock: ExitStack | None = PrivateAttr(default=None)
    _recipe_locks: ExitStack = PrivateAttr(default_factory=ExitStack)

    def invocation(self, file: RecipeFile, store: StoreResource, gpu: RocmGpu) -> Invocation:
        may_send = self.send or os.environ.get("XTRAIN_SEND") == "1"
        return Invocation(
            file.model_copy(update={"path": Path(self.copy_of)}) if self.copy_of else file,
            store.home,
            store.store,
            gpu.device_for(file.recipe),
            send=may_send and not self.local_only,
            allow_code_execution=self.allow_code_execution,
            override_reason=(self.override_reason or "").strip() or None,
            accept_data=self.accept_data,
            accept_test=(self.accept_test or "").strip() or None,
            on_validation=Pruner(Path(self.trial)) if self.trial else None,
        )

    def freeze(self, path: Path, stages: list[str], store: StoreResource, gpu: RocmGpu) -> Run:
        """Read the recipe and all that it names, as they are now. Builds and locks nothing."""
        invocation = self.invocation(load_recipe(path, self.overrides), store, gpu)
        self._check(invocation, stages, gpu)
        return Run(invocation, STAGES.with_checks(stages), self.force)

    def hold(self, run: dg.DagsterRun, store: StoreResource) -> None:
        """Show until the run's end that it has not been killed."""
        if self._run_lock is None:
            self._run_lock = ExitStack()
            self._run_lock.enter_context(holding(store.home, run.run_id))

    def join(
        self,
        path: Path,
        stages: list[str],
        run: dg.DagsterRun,
        store: StoreResource,
        gpu: RocmGpu,
        log: Callable[[str], None],
    ) -> Run:
        """The recipe as this run's first step froze it, so that an edit cannot split the run."""
        if (recipe_run := self._recipe_runs.get(path)) and recipe_run.run:
            return recipe_run.run
        self.hold(run, store)
        # Dagster's queue cannot do this: runs from the command line go around it.
        lock = Attempts(store.home, recipe_name(path.stem)).lock()
        try:
            self._recipe_locks.enter_context(lock.acquire(timeout=1))
        except TimeoutError:
            log("Waiting for another run of this recipe to end.")
        if not lock.is_locked:
            self._recipe_locks.enter_context(lock.acquire(poll_interval=0.5))
        invocation = self.invocation(load_recipe(path, self.overrides), store, gpu)
        invocation = replace(invocation, remembered=_origin(run) != "command")
        place_hold(invocation.file, store.home)
        if JOB_TAG in run.tags and (instance := self.get_resource_context().instance):
            # Only the run can say: on a cluster, the API is on another machine.
            instance.add_run_tags(run.run_id, {DEVICE_TAG: invocation.device.model_dump_json()})
        has_all = all(stage.name in stages for stage in STAGES.assets_of(invocation.recipe))
        whole = has_all and not self.overrides
        recipe_run = RecipeRun(invocation, stages, run.run_id, _origin(run), whole=whole)
        self._recipe_runs[path] = recipe_run
        for notice in invocation.file.notices:
            log(notice)
        self._check(invocation, stages, gpu)
        ahead = _checked_ahead(invocation, stages, run)
        frozen = recipe_run.freeze(STAGES.with_checks([*stages, *ahead]), self.force, log)
        if any(STAGES[name].trains for name in stages):
            for notice in [*gpu.notices(invocation), *sampling_notices(invocation)]:
                log(notice)
        return frozen

    def recipe_run(self, path: Path) -> RecipeRun | None:
        """None if the recipe could not be read."""
        return self._recipe_runs.get(path)

    def stop(self, path: Path) -> None:
        """After one stage fails, the recipe's independent stages should not use up a GPU."""
        self._stopped.add(path)

    def is_stopped(self, path: Path) -> bool:
        return path in self._stopped

    def teardown_after_execution(self, context: dg.InitResourceContext) -> None:
        recipe_runs, instance, run = list(self._recipe_runs.values()), context.instance, context.run
        with self._run_lock or ExitStack():
            self._recipe_runs, self._stopped, self._run_lock = {}, set(), None
            if not (instance and run and context.log):
                return
            with self._recipe_locks:
                now = instance.get_run_by_id(run.run_id)
                cancelled = bool(now and now.status.value in ("CANCELING", "CANCELED"))
                for recipe_run in recipe_runs:
                    recipe_run.close(cancelled=cancelled, log=context.log.warning)
            for invocation in (recipe_run.invocation for recipe_run in recipe_runs):
                _apply_retention(invocation, instance, context.log)
            if files := [each.invocation.file for each in recipe_runs]:
                expire_unattended(recipe_runs[0].invocation.home, files, context.log.warning)

    def _check(self, invocation: Invocation, stages: list[str], gpu: RocmGpu) -> None:
        STAGES.check_names(self.force, internal_too=True)
        if _uses_the_device(invocation, stages):
            gpu.check(invocation.recipe, invocation.device)


def _checked_ahead(invocation: Invocation, stages: list[str], run: dg.DagsterRun) -> list[str]:
    """The first step sets data aside, also where the check's step has a process of its own."""
    is_first = invocation.recipe.data.quarantine and bool(set(READERS) & set(stages))
    if not is_first or TOKEN_SHARDS.name in stages:
        return []
    selected = {key.path[-1] for key in run.asset_selection or ()}
    return [TOKEN_SHARDS.name] if not selected or TOKEN_SHARDS.name in selected else []


def _uses_the_device(invocation: Invocation, stages: list[str]) -> bool:
    recipe, is_live = invocation.recipe, invocation.registry.live_number() is not None
    for stage in STAGES.lineage(STAGES.with_checks(stages)):
        # A check of the data takes the device only to ask the live release.
        if stage.skip(recipe) or (stage.checks and not is_live):
            continue
        if stage.placement(recipe) == "device":
            return True
    return False


def _apply_retention(
    invocation: Invocation, instance: dg.DagsterInstance, log: logging.Logger
) -> None:
    if not (retention := invocation.recipe.automation.retention):
        return
    try:
        keep = {invocation.file.name: retention.releases}
        swept = collect_garbage(invocation.home, keep, retention.days, dry_run=False)
        forget_runs(instance, retention.days, job_name(invocation.file.name))
    except Exception as error:  # The run's own result stands, as does the next recipe's retention.
        log.warning(f"automation.retention stopped. {as_expected(error)}")
        return
    for notice in swept.notices:
        log.warning(f"automation.retention: {notice}")
    log.info(f"automation.retention freed {file_size_text(swept.bytes)}.")


def _origin(run: dg.DagsterRun) -> StartedBy:
    if COMMAND_TAG in run.tags:
        return "command"
    is_automatic = {"dagster/schedule_name", "dagster/sensor_name"} & set(run.tags)
    return "automation" if is_automatic else "ui"
