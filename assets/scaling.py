"""Scaling studies: a corpus and a fit for each study, and an experiment for each `unique_id`."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import dagster as dg
from pydantic import Field

from xtrain_dagster.assets.step import Step, fail_step, report_result
from xtrain_dagster.base.errors import UsageError, as_expected
from xtrain_dagster.base.home import Home
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.core.stage import AnyJob, Pins, Result, Stage
from xtrain_dagster.pipeline.upkeep.holds import holding_store
from xtrain_dagster.recipe.catalog import STUDIES
from xtrain_dagster.recipe.load import RecipeFile
from xtrain_dagster.resources.gpu import RocmGpu
from xtrain_dagster.resources.launcher import WorkerLauncher
from xtrain_dagster.resources.monitor import Monitor
from xtrain_dagster.resources.run_history import holding
from xtrain_dagster.resources.run_options import RunOptions
from xtrain_dagster.resources.store import StoreResource
from xtrain_dagster.stages.scaling.catalog import StudySource, remembered, study_names
from xtrain_dagster.stages.scaling.config import RESAMPLES
from xtrain_dagster.stages.scaling.dispatch import run_experiment
from xtrain_dagster.stages.scaling.ledger import Ledger
from xtrain_dagster.stages.scaling.stages import EXPERIMENT, recipe_for
from xtrain_dagster.store.entry import Output

STUDY_NAMES = dg.DynamicPartitionsDefinition(name=STUDIES)
UNIQUE_IDS = dg.DynamicPartitionsDefinition(name="scaling_experiments")
PARTITIONS = {"corpus": STUDY_NAMES, "experiment": UNIQUE_IDS, "fit": STUDY_NAMES}


class CorpusConfig(dg.Config):
    vocab_size: int | None = Field(default=None, description="By default, that of `models`.")
    source: str | None = Field(default=None, description="Set by the command line.")


class ExperimentConfig(dg.Config):
    study: str | None = Field(default=None, description="By default, the one that submitted it.")


class FitConfig(dg.Config):
    resamples: int = Field(default=RESAMPLES, description="Refits for the bootstrap intervals.")


@dataclass
class StudyStep:
    """One asset's step, which may build several stages."""

    context: dg.AssetExecutionContext
    built: bool = False

    def __post_init__(self) -> None:
        resources = self.context.resources
        self.name = self.context.asset_key.path[-1]
        self.monitor: Monitor = resources.monitor
        self.store: StoreResource = resources.store
        self.gpu: RocmGpu = resources.gpu
        self.launcher: WorkerLauncher = resources.launcher
        self.home: Home = self.store.home

    def invocation(self, file: RecipeFile) -> Invocation:
        return RunOptions().invocation(file, self.store, self.gpu)

    def log(self, message: str) -> None:
        self.context.log.info(message)
        self.monitor.log(self.name, message)

    def execute(self, stage: Stage[Pins], job: AnyJob) -> Output:
        self.built = True
        self.monitor.started(stage.name)
        resources = (RunOptions(), self.gpu, self.store, self.launcher, self.monitor)
        return Step(self.context, stage, *resources).execute(stage, job)

    def materialize(self, make: Callable[[], Result]) -> dg.MaterializeResult[None]:
        run_id, began = self.context.run.run_id, time.monotonic()
        self.monitor.started(self.name)
        try:
            with holding(self.home, run_id), holding_store(self.home, f"study-run-{run_id}"):
                result = make()
        except Exception as error:
            self.monitor.failed(self.name, as_expected(error))
            fail_step(error)
        return report_result(self.context, self.monitor, result, began)


def _asset(
    name: str, description: str, after: str | None = None
) -> Callable[[Callable[..., object]], dg.AssetsDefinition]:
    deps = (
        [dg.AssetDep([STUDIES, after], partition_mapping=dg.AllPartitionMapping())] if after else []
    )
    return dg.asset(
        key=[STUDIES, name],
        deps=deps,
        group_name=STUDIES,
        description=description,
        partitions_def=PARTITIONS[name],
        required_resource_keys={"gpu", "launcher", "monitor", "store"},
    )


@_asset("corpus", "A study's text, deduplicated, split and tokenised by the ordinary stages.")
def corpus(context: dg.AssetExecutionContext, config: CorpusConfig) -> dg.MaterializeResult[None]:
    step = StudyStep(context)

    def make() -> Result:
        from xtrain_dagster.stages.scaling.corpus import prepare_corpus

        if config.source:
            source = StudySource.model_validate_json(config.source)
        else:
            source = remembered(step.home, context.partition_key)
        file = source.load()
        size = config.vocab_size or file.study.models.vocab_size
        tokens, notices = prepare_corpus(
            step.invocation(recipe_for(file)), file, size, step.execute
        )
        source.remember(step.home)
        Ledger(step.home, file.name).set_budget(file.study.budget_seconds)
        output = Output(
            identity=tokens.sequences_key, metrics=tokens.model_dump(), notices=tuple(notices)
        )
        return Result("built" if step.built else "reused", output)

    return step.materialize(make)


@_asset("experiment", EXPERIMENT.description, after="corpus")
def experiment(
    context: dg.AssetExecutionContext, config: ExperimentConfig
) -> dg.MaterializeResult[None]:
    step, unique_id = StudyStep(context), context.partition_key

    def make() -> Result:
        ledgers = [
            Ledger(step.home, n) for n in study_names(step.home) if config.study in (None, n)
        ]
        found = [(each, ledger) for ledger in ledgers if (each := ledger.read().find(unique_id))]
        if not found:
            raise UsageError(f"No study has submitted {unique_id}. Use xtrain scaling run CONFIG.")
        submission, ledger = min(found, key=lambda pair: pair[0].has_ended)
        file = remembered(step.home, ledger.study).load()
        invocation = step.invocation(recipe_for(file, submission.training_config))
        entry = run_experiment(
            invocation, ledger, unique_id, context.run.run_id, step.execute, step.log
        )
        return Result("built" if step.built else "reused", entry.manifest.output, entry.path)

    return step.materialize(make)


@_asset("fit", "The scaling laws of a study's completed experiments.", after="experiment")
def fit(context: dg.AssetExecutionContext, config: FitConfig) -> dg.MaterializeResult[None]:
    step = StudyStep(context)

    def make() -> Result:
        from xtrain_dagster.stages.scaling.stored_fit import fit_study

        book = Ledger(step.home, context.partition_key).read()
        entry, built = fit_study(step.store.store, book, max(0, config.resamples))
        return Result("built" if built else "reused", entry.manifest.output, entry.path)

    return step.materialize(make)


def job_for(asset: str) -> str:
    return f"scaling_{asset}"


def scaling_jobs() -> list[dg.JobDefinition]:
    return [
        dg.define_asset_job(  # type: ignore[misc]  # Definitions resolves them.
            job_for(name),
            dg.AssetSelection.assets([STUDIES, name]),
            executor_def=dg.in_process_executor,
        )
        for name in PARTITIONS
    ]
