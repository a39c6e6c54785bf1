"""One stage of one recipe, run as a Dagster step."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import dagster as dg

from xtrain_dagster.assets.checks import data_check_result, gate_result
from xtrain_dagster.assets.metadata import metadata_of
from xtrain_dagster.base.errors import GateRefusedError, XtrainError, as_expected, is_disk_full
from xtrain_dagster.base.interrupts import held_back
from xtrain_dagster.core.stage import AnyJob, Pins, Stage, run_build
from xtrain_dagster.pipeline.graph import STAGES
from xtrain_dagster.pipeline.upkeep.room import require_room
from xtrain_dagster.releases.decision import Decision
from xtrain_dagster.resources.gpu import RocmGpu
from xtrain_dagster.resources.launcher import Work, WorkerLauncher
from xtrain_dagster.resources.monitor import Monitor
from xtrain_dagster.resources.publishers import Publishers
from xtrain_dagster.resources.run_options import RunOptions
from xtrain_dagster.resources.store import StoreResource
from xtrain_dagster.stages.data.stages import SOURCE_ROWS
from xtrain_dagster.store.entry import Output

LOG_PROGRESS_EVERY_SECONDS = 5
"""An event for each training step would swamp the event log."""


@dataclass
class Step:
    """Also the stage's Reporter: it speaks to the Dagster run and to the monitor alike."""

    context: dg.AssetExecutionContext
    stage: Stage[Pins]
    launchpad: RunOptions
    gpu: RocmGpu
    store: StoreResource
    launcher: WorkerLauncher
    monitor: Monitor
    publishers: Publishers = field(default_factory=Publishers)
    next_log: float = 0.0

    def log(self, message: str) -> None:
        with held_back():
            self.context.log.info(message)
        self.monitor.log(self.stage.name, message)

    def progress(self, done: int, total: int | None, note: str = "") -> None:
        self.monitor.progress(self.stage.name, done, total, note)
        if time.monotonic() >= self.next_log:
            self.next_log = time.monotonic() + LOG_PROGRESS_EVERY_SECONDS
            with held_back():
                self.context.log.info(f"{done}/{total or '?'} {note}")

    def execute(self, stage: Stage[Pins], job: AnyJob) -> Output:
        """Build this step's stage, or an internal one that it needs, where that stage asks."""
        if (stage.trains or stage is SOURCE_ROWS) and self._will_train():
            require_room(job.invocation)
        placement = stage.placement(job.recipe)
        if stage.checks and not job.references:
            placement = "worker"  # There is no model to ask.
        if placement == "inline":
            return run_build(stage.build, job, self)
        if placement == "worker":
            work = Work(stage.name, stage.build, job, self.gpu.hidden())
            return self.launcher.run(self.context, work, self).model_copy(update={"usage": None})
        device = job.invocation.device
        count, nodes = (device.count, job.recipe.hardware.nodes) if stage.trains else (1, 1)
        with self.gpu.lease(job.invocation, count, stage.name, self) as lease:
            work = Work(stage.name, stage.build, job, lease, count * (device.kind != "cpu"), nodes)
            return self.launcher.run(self.context, work, self)

    def _will_train(self) -> bool:
        selected = self.selected_stages()
        return any(stage.trains and stage.name in selected for stage in STAGES)

    def selected_stages(self) -> list[str]:
        """Those that this process runs: just one, under an executor with a process for each."""
        group = self.context.asset_key.path[0]
        keys = self.context.job_def.asset_layer.selected_asset_keys
        steps = self.context.get_step_execution_context().execution_plan.step_keys_to_execute
        here = [key for key in keys if key.to_python_identifier() in steps]
        return [key.path[-1] for key in here if key.path[:-1] == [group]]


def materialize(
    step: Step, recipe: Path
) -> Iterator[dg.MaterializeResult[None] | dg.AssetCheckResult]:
    launchpad, stage, run = step.launchpad, step.stage, None
    check = STAGES.check_of(stage.name)
    if launchpad.is_stopped(recipe):
        if stage.judges or check:  # Its check must have a result, and none can be had.
            raise dg.Failure("An earlier stage of this run failed.", allow_retries=False)
        return

    def fail(name: str | None, error: XtrainError) -> None:
        step.monitor.failed(name, error)
        if journal := launchpad.journal(recipe):
            journal.failed(error)

    try:
        stages, dagster_run = step.selected_stages(), step.context.run
        run = launchpad.join(recipe, stages, dagster_run, step.store, step.gpu, step.log)
        step.monitor.started(stage.name)
        began = time.monotonic()
        result = run.materialize(stage.name, step.execute, step.publishers.sender(step))
        verdict = run.gates.verdict(stage) if stage.judges and result.status != "skipped" else None
        decision = (
            run.gates.decision([(check or stage).name]) if verdict or check else Decision(None)
        )
    except Exception as error:
        launchpad.stop(recipe)
        fail(stage.name if run else None, failure := as_expected(error))
        if not isinstance(error, XtrainError) and not is_disk_full(error):
            raise
        raise dg.Failure(
            str(failure), {"exit_code": failure.exit_code}, allow_retries=False
        ) from None

    seconds = time.monotonic() - began
    step.monitor.finished(stage.name, result, seconds)
    if journal := launchpad.journal(recipe):
        journal.finished(stage.name, result)
    for notice in result.output.notices:
        step.context.log.warning(notice)
    yield dg.MaterializeResult(
        metadata=metadata_of(result, seconds), data_version=dg.DataVersion(result.output.identity)
    )
    if decision.objection:
        fail(stage.name, GateRefusedError(decision.objection.text))
    if check:
        if decision.objection:
            launchpad.stop(recipe)
        yield data_check_result(run.entries[check.name], decision)
    elif stage.judges:
        yield gate_result(verdict, decision)
