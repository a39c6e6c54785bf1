"""Whether training continues from the live release, or starts again from the base model."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import JsonValue

from xtrain_dagster.base.files import write_atomically
from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.core.builder import Builder
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.pipeline.gates import Gates
from xtrain_dagster.recipe.fields import flatten
from xtrain_dagster.recipe.train import WarmStart
from xtrain_dagster.releases.damage import damage_of
from xtrain_dagster.releases.decision import Existing, Objection, decide
from xtrain_dagster.releases.history import Snapshot
from xtrain_dagster.releases.registry import Registry
from xtrain_dagster.releases.release import TRAINED_ROWS, Release, Training
from xtrain_dagster.stages.data.sources.pinned import SourcePins
from xtrain_dagster.stages.data.stages import SOURCE_ROWS, DataInputs
from xtrain_dagster.stages.data.watch import aged_out_files
from xtrain_dagster.stages.train.stages import AUTOTUNE_PLAN, CHECKPOINT
from xtrain_dagster.store.entry import Ingredients

REFUSED = "the gate refused the warm start"


@dataclass(frozen=True)
class Start:
    training: Training
    ingredients: Ingredients
    """The checkpoint's."""
    why_full: str | None = None
    """Set when the recipe asks for a warm start and does not get one."""


@dataclass(frozen=True)
class Question:
    invocation: Invocation
    registry: Registry
    releases: Snapshot
    sources: SourcePins
    data: DataInputs
    full: Ingredients
    """Of the checkpoint that a full retrain would make."""


def choose_start(run: Builder, gates: Gates, full: Ingredients) -> Start:
    invocation, releases, sources = run.invocation, gates.releases, run.pins[SOURCE_ROWS.name]
    assert isinstance(sources, SourcePins)
    data = DataInputs({name: run.entries[name] for name in DataInputs.declared()})
    question = Question(invocation, gates.registry, releases, sources, data, full)
    wish, live = invocation.recipe.train.warm_start, releases.live
    if not wish.enabled or live is None:
        return _start(question, None)
    if recorded := _recorded(question):
        return recorded
    warm = _start(question, live)
    if live.training.recipe != warm.training.recipe:
        reason = f"the recipe or the base model has changed since release {live.number}"
    elif warm.training.warm_starts >= wish.full_every:
        reason = f"train.warm_start.full_every asks for one every {wish.full_every} releases"
    elif _was_refused(invocation, warm.ingredients.key):
        reason = REFUSED
    elif objection := _objection_to(question, live):
        reason = objection.text
    elif removed := _removed(question, live):
        reason = f"release {live.number} was trained on {removed}"
    else:
        return warm
    return _start(question, None, reason)


def _objection_to(question: Question, parent: Release) -> Objection | None:
    folder, store = question.registry.folder(parent.number), question.invocation.store
    damage = damage_of(folder, parent, ("checkpoint/", TRAINED_ROWS), store)
    return decide(Existing(parent, "warm start", damage), question.releases).objection


def note_refusal(invocation: Invocation, checkpoint_key: str) -> None:
    write_atomically(_refusal_note(invocation, checkpoint_key), _gates(invocation))


def _was_refused(invocation: Invocation, checkpoint_key: str) -> bool:
    """By these gates: one run with a stricter threshold says nothing about the usual recipe."""
    note = _refusal_note(invocation, checkpoint_key)
    return note.exists() and note.read_text(encoding="utf-8") == _gates(invocation)


def _gates(invocation: Invocation) -> str:
    return hash_value(flatten(invocation.recipe, ["eval", "quantize"]))


def _refusal_note(invocation: Invocation, checkpoint_key: str) -> Path:
    return invocation.home.recipes / invocation.file.name / "refused_warm_starts" / checkpoint_key


def _recorded(question: Question) -> Start | None:
    """How this recipe and data made a release before, so that running them again does nothing."""
    releases, store = question.releases, question.invocation.store
    for release in reversed(releases.releases):
        if release.training.question != question.full.key:
            continue
        if release.training.parent is None:
            return _start(question, None)
        parent = releases.numbered(release.training.parent)
        # Excluding a row that has aged out changes no shard, and must still be heeded.
        excludes_more = release.training.excluded != question.sources.excluded_digest
        if parent is None or (excludes_more and _removed(question, release)):
            continue
        start = _start(question, parent, wish=release.training.warm_start)
        if _was_refused(question.invocation, start.ingredients.key):
            return _start(question, None, REFUSED)  # by a gate that has changed since
        if releases.has_weights(parent) or store.get(CHECKPOINT.name, start.ingredients.key):
            return start
    return None


def _start(
    question: Question,
    parent: Release | None,
    why_full: str | None = None,
    wish: WarmStart | None = None,
) -> Start:
    full = question.full
    data = [entry.manifest.ingredients for entry in question.data.entries.values()]
    tokenising = question.data.token_shards.manifest.ingredients.pinned
    settings = [(each.version, each.settings) for each in (*data, full)]
    recipe = hash_value([settings, tokenising, full.pinned, full.inputs.get(AUTOTUNE_PLAN.name)])
    training = Training(question=full.key, recipe=recipe, excluded=question.sources.excluded_digest)
    if parent is None:
        return Start(training, full, why_full)
    wish = wish or question.invocation.recipe.train.warm_start
    streak = parent.training.warm_starts + 1
    warm = {"parent": parent.number, "warm_starts": streak, "warm_start": wish}
    origin: JsonValue = {
        "release": parent.number,
        "weights": parent.checkpoint,
        "replay": wish.replay,
        "lr_scale": wish.lr_scale,
    }
    ingredients = full.also_pinning({"the release it starts from": origin})
    return Start(training.model_copy(update=warm), ingredients)


def _removed(question: Question, release: Release) -> str | None:
    """Weights cannot forget a row, so one that is taken back calls for a full retrain."""
    from xtrain_dagster.stages.data.trained_rows import rows_that_left  # It loads pyarrow.

    sources = question.sources
    gone = rows_that_left(question.registry.folder(release.number), question.data)
    aged = aged_out_files(question.invocation.file, sources) if gone else set()
    excluded = set(sources.excluded)
    if taken := [row for row, file in gone.items() if row in excluded or file not in {None, *aged}]:
        return f"rows that have since been removed or excluded ({len(taken):,}, such as {taken[0]})"
    if gone and excluded and sources.excluded_digest != release.training.excluded:
        return "rows that have aged out, and that the changed data.exclude may name"
    return None
