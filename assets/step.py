"""One stage of one recipe, run as a Dagster step."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NoReturn

import dagster as dg

from xtrain_dagster.assets.results import data_check_result, gate_result, metadata_of
from xtrain_dagster.base.errors import GateRefusedError, XtrainError, as_expected, is_disk_full
from xtrain_dagster.base.interrupts import held_back
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.core.replay import Replay
from xtrain_dagster.core.stage import AnyJob, Pins, Result, Stage, run_build
from xtrain_dagster.pipeline.graph import STAGES
from xtrain_dagster.pipeline.upkeep.room import require_room
from xtrain_dagster.recipe.schema import Recipe
from xtrain_dagster.releases.decision import Decision
from xtrain_dagster.resources.dagster_private import assets_in_this_process
from xtrain_dagster.resources.gpu import RocmGpu
from xtrain_dagster.resources.launcher import WorkerLauncher
from xtrain_dagster.resources.monitor import Monitor
from xtrain_dagster.resources.publishers import Publishers
from xtrain_dagster.resources.run_options import RunOptions
from xtrain_dagster.resources.store import StoreResource
from xtrain_dagster.resources.teacher import TeacherResource
from xtrain_dagster.runtime.worker import Work
from xtrain_dagster.stages.asking.pins import pin_asked
from xtrain_dagster.store.entry import Output

LOG_PROGRESS_EVERY_SECONDS = 5
"""An event for each training step would swamp the event log."""


@dataclass
class StepReporter:
    """Writes to both the Dagster run and the monitor."""

    context: dg.AssetExecutionContext
    monitor: Monitor
    name: str
    next_log: float = 0.0

    def log(self, message: str) -> None:
        with held_back():
            self.context.log.info(message)
        self.monitor.log(self.name, message)

    def progress(self, done: int, total: int | None, note: str = "") -> None:
        self.monitor.progress(self.name, done, total, note)
        if time.monotonic() >= self.next_log:
            self.next_log = time.monotonic() + LOG_PROGRESS_EVERY_SECONDS
            with held_back():
                self.context.log.info(f"{done}/{total or '?'} {note}")


@dataclass
class Step:
    """Also the stage's Reporter."""

    context: dg.AssetExecutionContext
    stage: Stage[Pins]
    launchpad: RunOptions
    gpu: RocmGpu
    store: StoreResource
    launcher: WorkerLauncher
    monitor: Monitor
    publishers: Publishers = field(default_factory=Publishers)
    teacher: TeacherResource = field(default_factory=TeacherResource)

    def __post_init__(self) -> None:
        self._reporter = StepReporter(self.context, self.monitor, self.stage.name)

    def log(self, message: str) -> None:
        self._reporter.log(message)

    def progress(self, done: int, total: int | None, note: str = "") -> None:
        self._reporter.progress(done, total, note)

    def execute(self, stage: Stage[Pins], job: AnyJob) -> Output:
        """Build this step's stage, or an internal one that it needs, where that stage asks."""
        if (stage.trains or stage.leads_to_training) and self._will_train():
            serves = any(STAGES[name].serves for name in self.selected_stages())
            require_room(job.invocation, job.key if stage.trains else None, serves=serves)
        if stage.trains:
            self._require_judges_key(job.invocation)
        endpoints = self.teacher.endpoints(self.context.run.run_id)
        job = replace(job, invocation=replace(job.invocation, endpoints=endpoints))
        placement = stage.placement(job.recipe)
        if stage.checks and not job.references:
            placement = "worker"  # There is no model to ask.
        if placement == "inline":
            return run_build(stage.build, job, self)
        own, later = stage.torch_modules(job.recipe), self._modules_after(stage, job.recipe)
        hidden = self.gpu.hidden()
        work = Work(stage.name, stage.build, job, hidden, modules=own, later_modules=later)
        if placement == "worker":
            work = replace(work, needs_torch=stage.needs_torch)
            return self.launcher.run(self.context, work, self).model_copy(update={"usage": None})
        device = job.invocation.device
        count = device.count if stage.trains or stage.all_cards else 1
        nodes = job.recipe.hardware.nodes if stage.trains else 1
        cards = 0 if device.kind == "cpu" else count
        with self.gpu.lease(job.invocation, count, stage.name, self) as lease:
            work = replace(work, lease=lease, cards=cards, nodes=nodes)
            return self.launcher.run(self.context, work, self)

    def _require_judges_key(self, invocation: Invocation) -> None:
        """New weights give new answers to mark. A rerun's have been marked before."""
        judge = invocation.recipe.eval.judge
        is_gated = any(STAGES[name].judges for name in self.selected_stages())
        if judge and judge.url and is_gated and not isinstance(invocation, Replay):
            pin_asked(invocation, judge, "eval.judge").read_key()

    def _modules_after(self, first: Stage[Pins], recipe: Recipe) -> tuple[str, ...]:
        """What the stages import that this run may build after this one."""
        coming = STAGES.lineage(STAGES.with_checks(self.selected_stages()))
        stages = coming[coming.index(first) + 1 :] if first in coming else []
        return tuple(module for stage in stages for module in stage.torch_modules(recipe))

    def _will_train(self) -> bool:
        selected = self.selected_stages()
        return any(stage.trains and stage.name in selected for stage in STAGES)

    def selected_stages(self) -> list[str]:
        """Those that this process runs: just one, under an executor with a process for each."""
        group = self.context.asset_key.path[0]
        keys = assets_in_this_process(self.context)
        names = [key.path[-1] for key in keys if key.path[:-1] == [group]]
        return [name for name in names if any(stage.name == name for stage in STAGES)]


def report_result(
    context: dg.AssetExecutionContext, monitor: Monitor, result: Result, began: float
) -> dg.MaterializeResult[None]:
    """Tell the monitor and the run's log of an asset's result, and give it in Dagster's form."""
    seconds = time.monotonic() - began
    monitor.finished(context.asset_key.path[-1], result, seconds)
    for notice in result.output.notices:
        context.log.warning(notice)
    version = dg.DataVersion(result.output.identity)
    return dg.MaterializeResult(metadata=metadata_of(result, seconds), data_version=version)


def fail_step(error: Exception) -> NoReturn:
    """An expected error becomes a failure with its exit code. A bug keeps its traceback."""
    if not isinstance(error, XtrainError) and not is_disk_full(error):
        raise error
    failure = as_expected(error)
    raise dg.Failure(str(failure), {"exit_code": failure.exit_code}, allow_retries=False) from None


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
        step.monitor.set_aside(run.quarantined if run else ())
        if recipe_run := launchpad.recipe_run(recipe):
            recipe_run.failed(error)

    try:
        stages, dagster_run = step.selected_stages(), step.context.run
        run = launchpad.join(recipe, stages, dagster_run, step.store, step.gpu, step.log)
        step.monitor.started(stage.name)
        began = time.monotonic()
        result = run.materialize(stage.name, step.execute, step.publishers.sender(step))
        verdict = run.gates.verdict(stage) if stage.judges and result.status != "skipped" else None
        decision = Decision(None)
        if verdict or check:
            decision = run.gates.decision([(check or stage).name])
    except Exception as error:
        launchpad.stop(recipe)
        fail(stage.name if run else None, as_expected(error))
        fail_step(error)

    step.monitor.set_aside(run.quarantined)
    materialized = report_result(step.context, step.monitor, result, began)
    if recipe_run := launchpad.recipe_run(recipe):
        recipe_run.finished(stage.name, result, step.context.log.warning)
    yield materialized
    if decision.objection:
        fail(stage.name, GateRefusedError(decision.objection.text))
    if check:
        if decision.objection:
            launchpad.stop(recipe)
        yield data_check_result(run.entries[check.name], decision, run.quarantined)
    elif stage.judges:
        yield gate_result(verdict, decision)
