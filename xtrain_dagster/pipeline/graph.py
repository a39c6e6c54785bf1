"""The table of stages, in the order they run."""

from collections.abc import Iterable, Sequence
from functools import cache
from pkgutil import resolve_name

from xtrain_dagster.errors import UsageError
from xtrain_dagster.hashing import hash_value
from xtrain_dagster.pipeline.stage import Pins, Stage
from xtrain_dagster.recipe.fields import flatten
from xtrain_dagster.recipe.schema import Recipe

# Each stage is the constant of its name, in capitals, in this package's `stages` module.
PACKAGES = {
    "source_rows": "data",
    "eval_items": "evaluate",
    "dataset_shards": "data",
    "token_shards": "data",
    "data_check": "data_check",
    "autotune_plan": "train",
    "checkpoint": "train",
    "baseline_report": "evaluate",
    "eval_report": "evaluate",
    "quantized_weights": "quantize",
    "merged_weights": "quantize",
    "serving_bundle": "serve",
    "receipt": "receipt",
    "published_listing": "publish",
}

# Fields that name something outside the recipe. A key holds what they name, by content. The UI
# cannot afford to look, so it shows a stage as stale when the name itself changes.
NAMES = {
    "source_rows": ("data.path", "data.hf_id", "data.revision", "data.cid", "data.eval_path"),
    "eval_items": ("eval.suites", "eval.harness"),
    "token_shards": ("model.name", "model.revision"),
    "autotune_plan": ("model.name", "model.revision"),
    "checkpoint": ("train.batch", "hardware.gpus", "hardware.nodes", "hardware.cpu_processes"),
    "baseline_report": ("model.name", "model.revision", "eval.regression.baseline"),
}


@cache
def stage_named(name: str) -> Stage[Pins]:
    stage: Stage[Pins] = resolve_name(f"xtrain_dagster.{PACKAGES[name]}.stages:{name.upper()}")
    return stage


def asset_stages() -> list[Stage[Pins]]:
    return [stage for stage in map(stage_named, PACKAGES) if not stage.internal]


def lineage(names: Iterable[str], *, waited_for: bool = True) -> list[Stage[Pins]]:
    """These stages and all that they need, in the order they run."""
    needed = set(names)
    for name in reversed(PACKAGES):
        if name in needed:
            stage = stage_named(name)
            needed.update(stage.inputs, stage.waits_for if waited_for else ())
    return [stage_named(name) for name in PACKAGES if name in needed]


def check_of(name: str) -> Stage[Pins] | None:
    return next((stage for stage in map(stage_named, PACKAGES) if stage.checks == name), None)


def with_checks(names: Sequence[str]) -> list[str]:
    return [*names, *(check.name for check in map(check_of, names) if check)]


def asset_inputs(stage: Stage[Pins]) -> list[str]:
    """The assets a stage reads, looking through internal stages."""
    names: list[str] = []
    for source in map(stage_named, stage.inputs):
        if not source.checks:
            names += asset_inputs(source) if source.internal else [source.name]
    return list(dict.fromkeys(names))


def settings_hash(stages: Iterable[Stage[Pins]], recipe: Recipe) -> str:
    return hash_value([(stage.name, stage.version, stage.settings(recipe)) for stage in stages])


def code_version(stage: Stage[Pins], recipe: Recipe) -> str:
    """Dagster does not pass staleness down the graph, so this covers all earlier stages too."""
    stages = lineage([stage.name], waited_for=False)
    named = [field for each in stages for field in NAMES.get(each.name, ())]
    return hash_value([settings_hash(stages, recipe), flatten(recipe, named)])[:12]


def check_stage_names(names: Iterable[str], *, internal_too: bool = False) -> None:
    known = [stage.name for stage in asset_stages()]
    for name in names:
        if name not in (PACKAGES if internal_too else known):
            raise UsageError(f"{name} is not a stage. The stages are {', '.join(known)}.")
