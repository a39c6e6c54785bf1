"""Finding again the recipe, data and weights that a receipt names."""

from copy import deepcopy
from dataclasses import fields
from pathlib import Path
from typing import Any

from xtrain_dagster.base.errors import UsageError, XtrainError
from xtrain_dagster.base.home import Home
from xtrain_dagster.base.redaction import HIDDEN
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.core.model_names import RELEASE_PREFIX, parent_recipe
from xtrain_dagster.core.replay import Replay
from xtrain_dagster.models.weights import Weights
from xtrain_dagster.recipe.overrides import with_value
from xtrain_dagster.recipe.schema import Recipe
from xtrain_dagster.releases.history import State
from xtrain_dagster.releases.receipt import Receipt
from xtrain_dagster.releases.registry import Registry
from xtrain_dagster.releases.release import Parent, Reference, Release
from xtrain_dagster.stages.data.kinds import kind_for
from xtrain_dagster.stages.data.quarantine_pins import as_recorded
from xtrain_dagster.stages.data.sources.pinned import PinnedSource, SourcePins
from xtrain_dagster.stages.data.stages import DATASET_SHARDS, SOURCE_ROWS, pin_as_released
from xtrain_dagster.stages.receipt.lineage import data_origins
from xtrain_dagster.stages.receipt.locations import LOCAL_PATHS, find_local_paths, hidden_locations
from xtrain_dagster.stages.receipt.unasked import stored_entry, stored_instead, without_asking
from xtrain_dagster.stages.train.metrics import CheckpointMetrics
from xtrain_dagster.stages.train.stages import CHECKPOINT
from xtrain_dagster.stages.train.targets import with_recorded_targets
from xtrain_dagster.store.store import Store

OUTWARD = ("publish", "predict", "receipt", "telemetry", "automation")
"""Sections that change no weights, and would write or send something."""


def restored_recipe(receipt: Receipt, home: Home, inputs: Path, scratch: Path) -> dict[str, Any]:
    """With each Hub name pinned to its commit. The copy of a new plan goes to `scratch`."""
    recipe: Any = {k: deepcopy(v) for k, v in receipt.recipe_as_written.items() if k not in OUTWARD}
    for field, place in _found_again(receipt, home, inputs).items():
        recipe = with_value(recipe, field.split("."), place, field)
    without_asking(recipe, has_shards=DATASET_SHARDS.name in stored_instead(receipt, home))
    if variables := recipe.get("train", {}).get("env"):
        recipe["train"]["env"] = {k: v for k, v in variables.items() if HIDDEN not in v}
    recipe = with_recorded_targets(recipe, receipt.stages[CHECKPOINT.name].ingredients.settings)
    if receipt.base_model.commit:
        recipe["model"]["revision"] = receipt.base_model.commit
    trained, asked = receipt.stages[CHECKPOINT.name].origin, Recipe.model_validate(recipe)
    if trained and asked.names_a_card and trained.device.arch != asked.hardware.gfx_arch:
        recipe["hardware"]["name"] = "local"  # Such a recipe used to take what device there was.
    regression = recipe.get("eval", {}).get("regression", {})
    if parent_recipe(regression.get("baseline", "")):
        del regression["baseline"]
    recipe.setdefault("autotune", {})["plan_path"] = str(scratch / "plan.json")
    if receipt.tuning:
        recipe["autotune"]["enabled"] = False
    read = receipt.stages[SOURCE_ROWS.name].ingredients
    origins = data_origins(Recipe.model_validate(recipe), read)
    commits = [origin.commit for origin in origins if origin.field != "data.eval_path"]
    sources = [recipe["data"], *recipe["data"].get("mix", ())]
    for source, commit in zip(sources, commits, strict=True):
        source.pop("window_days", None)  # The receipt names the files, whatever their age is now.
        if commit:
            source["revision"] = commit
    return dict(recipe)


def _found_again(receipt: Receipt, home: Home, inputs: Path) -> dict[str, str]:
    """Each hidden location: where it was, if this home knows, or else by its name in `inputs`."""
    releases = Registry.of(home, receipt.recipe_name).root
    known = find_local_paths(releases, receipt.files.get(LOCAL_PATHS)).paths
    places = {}
    for field, name in hidden_locations(receipt.recipe_as_written):
        here, before = inputs / (name or field), known.get(field)
        if before and (Path(before).expanduser().exists() or not here.exists()):
            places[field] = before
        else:
            places[field] = str(here)
        if field == "model.name" and not Path(places[field]).expanduser().exists():
            raise UsageError(
                f"The base model was a local folder, {name}. Give the folder that holds it with "
                "--inputs."
            )
    return places


def replay_of(invocation: Invocation, receipt: Receipt, home: Home) -> Replay:
    entries = stored_instead(receipt, home)
    sources = SourcePins(kind=kind_for(invocation.recipe), sources=())
    try:
        if SOURCE_ROWS.name not in entries:
            sources = _sources(invocation, receipt, home)
    except XtrainError as error:
        if (rows := stored_entry(receipt, SOURCE_ROWS.name, home)) is None:
            raise UsageError(
                f"{error}\nThe store no longer holds the rows as they were read. Give the folder "
                "that the recipe's paths begin at with --inputs."
            ) from None
        entries[SOURCE_ROWS.name] = rows
    trained = receipt.stages[CHECKPOINT.name]
    return Replay(
        **{each.name: getattr(invocation, each.name) for each in fields(invocation)},
        pins={SOURCE_ROWS.name: sources},
        entries=entries,
        references={DATASET_SHARDS.name: _kept_out(receipt, home)},
        base=_base(invocation, receipt, home),
        parent=_parent(receipt, home),
        speed=(CheckpointMetrics.of(trained).dtype, receipt.tuning) if receipt.tuning else None,
    )


def _sources(invocation: Invocation, receipt: Receipt, home: Home) -> SourcePins:
    """The sources as they are today, without the files that have been added since."""
    then = receipt.stages[SOURCE_ROWS.name].ingredients
    today = pin_as_released(invocation, then, receipt.recipe_name, home)

    def as_it_was(source: PinnedSource, digests: dict[str, str]) -> PinnedSource:
        if source.is_feedback:
            return source
        items = [each for each in source.listing.items if digests.get(each.name) == each.digest]
        if lost := sorted(digests.keys() - {each.name for each in items}):
            raise UsageError(f"{source.field}: {', '.join(lost[:5])} has changed or is gone.")
        listing = source.listing.model_copy(update={"items": tuple(items)})
        return source.model_copy(update={"listing": listing})

    origins = data_origins(invocation.recipe, then)
    narrowed = map(as_it_was, today.sources, (origin.digests for origin in origins))
    sources = today.model_copy(update={"sources": tuple(narrowed)})
    for name, value in sources.content().items():
        changes_rows = name in ("the excluded rows", "what is redacted")
        changes_rows |= name.endswith(".transform")
        changes_rows |= name == "the answers' schema" and name in then.pinned
        if changes_rows and value != then.pinned.get(name):
            raise UsageError(f"Since the release, {name} changed.")
    return as_recorded(sources, receipt.stages[SOURCE_ROWS.name])


def _base(invocation: Invocation, receipt: Receipt, home: Home) -> Weights:
    recorded = receipt.base_model
    if parent_recipe(recorded.name):
        recipe, _, number = recorded.name.removeprefix(RELEASE_PREFIX).rpartition("@")
        registry, release = _release(home, recipe, int(number), recorded.identity)
        return registry.checkpoint(release, recorded.name)
    if (base := invocation.base_model()).identity != recorded.identity:
        raise UsageError(f"model.name: {base.name} has changed since the release was made.")
    return base


def _parent(receipt: Receipt, home: Home) -> Parent | None:
    if not (parent := receipt.parent) or not parent.warm_start:
        return None
    registry, release = _release(home, parent.recipe, parent.release, parent.checkpoint)
    return registry.parent(release, parent.warm_start)


def _kept_out(receipt: Receipt, home: Home) -> tuple[Reference, ...]:
    """The release whose test was kept out of the training rows, if this home has it.

    Without it, the shards differ only if that test is among the rows.
    """
    pinned: Any = receipt.stages[DATASET_SHARDS.name].ingredients.pinned.get("the live release")
    if not pinned:
        return ()
    registry = Registry.of(home, receipt.recipe_name)
    snapshot = registry.snapshot()
    for release in snapshot.releases:
        for state in (snapshot.state, State()):
            new_test = state.new_tests.get(release.number)
            if pinned[0] == (new_test.digest if new_test else release.test_digest):
                found = registry.reference("live", release, state, Store(home.store))
                return (found.model_copy(update={"damage": None}),)  # Its weights are not needed.
    return ()


def _release(home: Home, recipe: str, number: int, checkpoint: str) -> tuple[Registry, Release]:
    registry = Registry.of(home, recipe)
    snapshot = registry.snapshot()
    release = snapshot.numbered(number)
    if not release or release.checkpoint != checkpoint:
        raise UsageError(
            f"It was trained on top of release {number} of {recipe}, which {home.root} lacks. "
            "Rerun it where that release is, or set XTRAIN_HOME."
        )
    registry.require_weights(snapshot, release)
    return registry, release
