"""Whether training continues from the live release, or starts again from the base model."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from pydantic import JsonValue

from xtrain_dagster.data.sources.pinned import SourcePins
from xtrain_dagster.data.watch import aged_out_files
from xtrain_dagster.files import write_atomically
from xtrain_dagster.hashing import hash_value
from xtrain_dagster.pipeline.launch import Launch
from xtrain_dagster.recipe.fields import flatten
from xtrain_dagster.recipe.train import WarmStart
from xtrain_dagster.releases.damage import damage_of
from xtrain_dagster.releases.decision import Existing, Objection, decide
from xtrain_dagster.releases.history import Snapshot
from xtrain_dagster.releases.registry import Registry
from xtrain_dagster.releases.release import TRAINED_ROWS, Release, Training
from xtrain_dagster.store.entry import Entry, Ingredients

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
    launch: Launch
    registry: Registry
    releases: Snapshot
    sources: SourcePins
    entries: Mapping[str, Entry]
    """The three data stages."""
    full: Ingredients
    """Of the checkpoint that a full retrain would make."""


def choose_start(question: Question) -> Start:
    launch, releases = question.launch, question.releases
    wish, live = launch.recipe.train.warm_start, releases.live
    if not wish.enabled or live is None:
        return _start(question, None)
    if recorded := _recorded(question):
        return recorded
    warm = _start(question, live)
    if live.training.recipe != warm.training.recipe:
        reason = f"the recipe or the base model has changed since release {live.number}"
    elif warm.training.warm_starts >= wish.full_every:
        reason = f"train.warm_start.full_every asks for one every {wish.full_every} releases"
    elif _was_refused(launch, warm.ingredients.key):
        reason = REFUSED
    elif objection := _objection_to(question, live):
        reason = objection.text
    elif removed := _removed(question, live):
        reason = f"release {live.number} was trained on {removed}"
    else:
        return warm
    return _start(question, None, reason)


def _objection_to(question: Question, parent: Release) -> Objection | None:
    folder, store = question.registry.folder(parent.number), question.launch.store
    damage = damage_of(folder, parent, ("checkpoint/", TRAINED_ROWS), store)
    return decide(Existing(parent, "warm start", damage), question.releases).objection


def note_refusal(launch: Launch, checkpoint_key: str) -> None:
    write_atomically(_refusal_note(launch, checkpoint_key), _gates(launch))


def _was_refused(launch: Launch, checkpoint_key: str) -> bool:
    """By these gates: one run with a stricter threshold says nothing about the usual recipe."""
    note = _refusal_note(launch, checkpoint_key)
    return note.exists() and note.read_text(encoding="utf-8") == _gates(launch)


def _gates(launch: Launch) -> str:
    return hash_value(flatten(launch.recipe, ["eval", "quantize"]))


def _refusal_note(launch: Launch, checkpoint_key: str) -> Path:
    return launch.home.recipes / launch.file.name / "refused_warm_starts" / checkpoint_key


def _recorded(question: Question) -> Start | None:
    """How this recipe and data made a release before, so that running them again does nothing."""
    releases, store = question.releases, question.launch.store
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
        if _was_refused(question.launch, start.ingredients.key):
            return _start(question, None, REFUSED)  # by a gate that has changed since
        if releases.has_weights(parent) or store.get("checkpoint", start.ingredients.key):
            return start
    return None


def _start(
    question: Question,
    parent: Release | None,
    why_full: str | None = None,
    wish: WarmStart | None = None,
) -> Start:
    full = question.full
    data = [entry.manifest.ingredients for entry in question.entries.values()]
    tokenising = question.entries["token_shards"].manifest.ingredients.pinned
    settings = [(each.version, each.settings) for each in (*data, full)]
    recipe = hash_value([settings, tokenising, full.pinned, full.inputs.get("autotune_plan")])
    training = Training(question=full.key, recipe=recipe, excluded=question.sources.excluded_digest)
    if parent is None:
        return Start(training, full, why_full)
    wish = wish or question.launch.recipe.train.warm_start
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
    from xtrain_dagster.data.trained_rows import rows_that_left  # It loads pyarrow.

    sources = question.sources
    gone = rows_that_left(question.registry.folder(release.number), question.entries)
    aged = aged_out_files(question.launch.file, sources) if gone else set()
    excluded = set(sources.excluded)
    if taken := [row for row, file in gone.items() if row in excluded or file not in {None, *aged}]:
        return f"rows that have since been removed or excluded ({len(taken):,}, such as {taken[0]})"
    if gone and excluded and sources.excluded_digest != release.training.excluded:
        return "rows that have aged out, and that the changed data.exclude may name"
    return None
