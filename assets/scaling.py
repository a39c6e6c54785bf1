"""Scaling studies: a corpus and a fit for each study, and an experiment for each `unique_id`."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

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
from xtrain_dagster.resources.run_history import holding
from xtrain_dagster.resources.run_options import RunOptions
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
    home: Home
    began: float = field(default_factory=time.monotonic)
    built: bool = False

    def invocation(self, file: RecipeFile) -> Invocation:
        resources = self.context.resources
        return RunOptions().invocation(file, resources.store, resources.gpu)

    def log(self, message: str) -> None:
        self.context.log.info(message)
        self.context.resources.monitor.log(self.context.asset_key.path[-1], message)

    def execute(self, stage: Stage[Pins], job: AnyJob) -> Output:
        self.built, given = True, self.context.resources
        given.monitor.started(stage.name)
        resources = (RunOptions(), given.gpu, given.store, given.launcher, given.monitor)
        return Step(self.context, stage, *resources).execute(stage, job)

    def result(self, output: Output, path: Path | None = None) -> dg.MaterializeResult[None]:
        result = Result("built" if self.built else "reused", output, path)
        return report_result(self.context, self.context.resources.monitor, result, self.began)


@contextmanager
def _running(context: dg.AssetExecutionContext) -> Iterator[StudyStep]:
    name, run_id = context.asset_key.path[-1], context.run.run_id
    monitor, home = context.resources.monitor, context.resources.store.home
    monitor.started(name)
    try:
        with holding(home, run_id), holding_store(home, f"study-run-{run_id}"):
            yield StudyStep(context, home)
    except Exception as error:
        monitor.failed(name, as_expected(error))
        fail_step(error)


def _asset(
    name: str, description: str, after: str | None = None
) -> Callable[[Callable[..., object]], dg.AssetsDefinition]:
    mapping = dg.AllPartitionMapping()
    return dg.asset(
        key=[STUDIES, name],
        deps=[dg.AssetDep([STUDIES, after], partition_mapping=mapping)] if after else [],
        group_name=STUDIES,
        description=description,
        partitions_def=PARTITIONS[name],
        required_resource_keys={"gpu", "launcher", "monitor", "store"},
    )


@_asset("corpus", "A study's text, deduplicated, split and tokenised by the ordinary stages.")
def corpus(context: dg.AssetExecutionContext, config: CorpusConfig) -> dg.MaterializeResult[None]:
    with _running(context) as step:
        from xtrain_dagster.stages.scaling.corpus import prepare_corpus

        if config.source:
            source = StudySource.model_validate_json(config.source)
        else:
            source = remembered(step.home, context.partition_key)
        file = source.load()
        size = config.vocab_size or file.study.models.vocab_size
        invocation = step.invocation(recipe_for(file))
        tokens, notices = prepare_corpus(invocation, file, size, step.execute)
        source.remember(step.home)
        Ledger(step.home, file.name).set_budget(file.study.budget_seconds)
    return step.result(
        Output(identity=tokens.sequences_key, metrics=tokens.as_json(), notices=tuple(notices))
    )


@_asset("experiment", EXPERIMENT.description, after="corpus")
def experiment(
    context: dg.AssetExecutionContext, config: ExperimentConfig
) -> dg.MaterializeResult[None]:
    unique_id, run_id = context.partition_key, context.run.run_id
    with _running(context) as step:
        studies = [name for name in study_names(step.home) if config.study in (None, name)]
        ledgers = [Ledger(step.home, name) for name in studies]
        found = [(each, ledger) for ledger in ledgers if (each := ledger.read().find(unique_id))]
        if not found:
            raise UsageError(f"No study has submitted {unique_id}. Use xtrain scaling run CONFIG.")
        submission, ledger = min(found, key=lambda pair: pair[0].has_ended)
        file = remembered(step.home, ledger.study).load()
        invocation = step.invocation(recipe_for(file, submission.training_config))
        entry = run_experiment(invocation, ledger, unique_id, run_id, step.execute, step.log)
    return step.result(entry.manifest.output, entry.path)


@_asset("fit", "The scaling laws of a study's completed experiments.", after="experiment")
def fit(context: dg.AssetExecutionContext, config: FitConfig) -> dg.MaterializeResult[None]:
    with _running(context) as step:
        from xtrain_dagster.stages.scaling.stored_fit import fit_recipe, fit_study

        ledger = Ledger(step.home, context.partition_key)
        invocation = step.invocation(fit_recipe(ledger.study))
        entry = fit_study(invocation, ledger.read(), max(0, config.resamples), step.execute)
    return step.result(entry.manifest.output, entry.path)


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
