"""The assets of a recipe, and those that all runs without a recipe file of their own share."""

from collections.abc import Iterator, Sequence

import dagster as dg

from xtrain_dagster.assets.results import CHECK
from xtrain_dagster.assets.step import Step, materialize
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.markdown import code_block
from xtrain_dagster.core.stage import Pins, Stage
from xtrain_dagster.pipeline.graph import STAGES
from xtrain_dagster.recipe.catalog import ADHOC, BrokenRecipe
from xtrain_dagster.recipe.load import RecipeFile
from xtrain_dagster.resources.gpu import RocmGpu
from xtrain_dagster.resources.launcher import WorkerLauncher
from xtrain_dagster.resources.monitor import Monitor
from xtrain_dagster.resources.publishers import Publishers
from xtrain_dagster.resources.run_options import RunOptions
from xtrain_dagster.resources.store import StoreResource
from xtrain_dagster.resources.teacher import TeacherResource

ADHOC_PARTITIONS = dg.DynamicPartitionsDefinition(name=ADHOC)


def recipe_assets(
    file: RecipeFile | None, after: Sequence[dg.AssetKey]
) -> list[dg.AssetsDefinition]:
    """Its first steps wait for `after`. Without a file, the run's partition names the recipe."""
    stages = STAGES.assets_of(file.recipe) if file else STAGES.assets
    return [_asset(stage, stages, file, after) for stage in stages]


def broken_asset(recipe: BrokenRecipe) -> dg.AssetsDefinition:
    @dg.asset(
        key=[recipe.name, "broken_recipe"],
        group_name=recipe.name,
        description=f"This recipe cannot be read.\n\n{code_block(recipe.error)}",
    )
    def broken_recipe() -> None:
        raise dg.Failure(recipe.error, allow_retries=False)

    return broken_recipe


def _asset(
    stage: Stage[Pins],
    stages: Sequence[Stage[Pins]],
    file: RecipeFile | None,
    after: Sequence[dg.AssetKey],
) -> dg.AssetsDefinition:
    group = file.name if file else ADHOC
    key = dg.AssetKey([group, stage.name])
    inputs = [name for name in STAGES.asset_inputs(stage) if STAGES[name] in stages]
    checks = {CHECK: "The weights are not measurably worse."} if stage.judges else {}
    if check := STAGES.check_of(stage.name):
        checks[check.name] = check.description

    @dg.asset(
        key=key,
        # A run freezes the parent's live release at its first step, so all first steps wait for it.
        deps=[dg.AssetKey([group, name]) for name in inputs] or after,
        group_name=group,
        description=stage.description,
        code_version=STAGES.code_version(stage, file.recipe) if file else str(stage.version),
        check_specs=[
            dg.AssetCheckSpec(name, asset=key, blocking=True, description=description)
            for name, description in checks.items()
        ],
        partitions_def=None if file else ADHOC_PARTITIONS,
        output_required=bool(checks),
        op_tags={"dagster/priority": -STAGES.assets.index(stage)},
    )
    def stage_asset(
        context: dg.AssetExecutionContext,
        launchpad: RunOptions,
        gpu: RocmGpu,
        store: StoreResource,
        launcher: WorkerLauncher,
        monitor: dg.ResourceParam[Monitor],
        publishers: Publishers,
        teacher: TeacherResource,
    ) -> Iterator[dg.MaterializeResult[None] | dg.AssetCheckResult]:
        step = Step(context, stage, launchpad, gpu, store, launcher, monitor, publishers, teacher)
        path = file.path if file else store.home.noted_path(context.partition_key)
        if path is None:
            raise UsageError(f"No recipe is known as {context.partition_key}. Use xtrain run FILE.")
        yield from materialize(step, path)

    return stage_asset
