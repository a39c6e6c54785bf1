"""`xtrain gc --purge-unredacted`, but for Dagster's own records."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from xtrain_dagster.base.files import discard, write_atomically
from xtrain_dagster.base.home import Home
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.core.last_used import USED
from xtrain_dagster.personal_data.redactor import Redactor
from xtrain_dagster.pipeline.erasure.purge import NOTES, QUOTING_KINDS
from xtrain_dagster.pipeline.erasure.releases import erase_from_releases
from xtrain_dagster.pipeline.erasure.rows import ROW_CACHES
from xtrain_dagster.pipeline.unredacted.texts import ValueEraser
from xtrain_dagster.releases.manner import manner_of
from xtrain_dagster.releases.registry import Registry
from xtrain_dagster.stages.asking.redacted_replies import redacted_key
from xtrain_dagster.stages.asking.stored_replies import erase_replies
from xtrain_dagster.stages.data.asked_rows import asked_ids
from xtrain_dagster.stages.data.redacting.counts import kinds_of
from xtrain_dagster.stages.data.redacting.feedback import redacted_feedback
from xtrain_dagster.stages.data.stages import SOURCE_ROWS, TOKEN_SHARDS
from xtrain_dagster.traffic.captures import Capture, Captures
from xtrain_dagster.traffic.feedback import FeedbackLog
from xtrain_dagster.traffic.shadow_files import ShadowFiles

KINDS = (SOURCE_ROWS.name, TOKEN_SHARDS.name, *QUOTING_KINDS)
CACHES = ("parsed", "part-embeddings", *ROW_CACHES)


def purge_unredacted(home: Home, runs: Sequence[Invocation], *, dry_run: bool) -> list[Path]:
    """Gives what is removed or rewritten. No run may be using the store meanwhile.

    `runs` are the recipes that redact. What is removed is built again when it is needed.
    """
    changed: list[Path] = []
    theirs = {row for name in _others(home, runs) for row in asked_ids(home, name)}
    asked = {run.file.name: {*asked_ids(home, run.file.name)} for run in runs}
    for run in runs:
        assert run.redactor is not None, "the recipe redacts"
        not_own = theirs | (set().union(*asked.values()) - asked[run.file.name])
        changed += _rewrite(home, run.file.name, run.redactor, not_own, dry_run)
    kept = {*_kept(home, runs)}
    patterns = [f"{kind}/*/" for kind in (*KINDS, "scratch", *(f"cache/{n}" for n in CACHES))]
    gone = [path for each in patterns for path in home.store.glob(each) if path not in kept]
    gone += home.logs.glob("*/")
    for path in () if dry_run else gone:
        discard(path, home.store / "trash")
    return sorted({*changed, *gone})


def _rewrite(
    home: Home, recipe: str, redactor: Redactor, theirs: set[str], dry_run: bool
) -> Iterator[Path]:
    """`theirs` are the rows that other recipes' teachers were given."""
    eraser = ValueEraser((), redactor=redactor)
    yield from erase_from_releases(home, eraser, recipe, dry_run=dry_run)
    notes = (folder for pattern in NOTES for folder in home.root.glob(pattern))
    # Each run's logs go whole.
    shared = [folder for folder in notes if folder.parent not in (home.recipes, home.logs)]
    for folder in (home.recipes / recipe, *shared):
        for path, content in eraser.from_folder(folder).items():
            if not dry_run:
                write_atomically(path, content)
            yield path

    def reply(about: Sequence[str], text: str) -> str:
        return redactor.text(text) if theirs.isdisjoint(about) else text

    # As a run stores them, so that a recipe that does not redact asks again.
    yield from erase_replies(
        home, reply, partial(redacted_key, redactor.redaction), dry_run=dry_run
    )
    yield from ShadowFiles(home, recipe).erase(lambda _: True, dry_run=dry_run)
    captures, feedback = Captures(home, recipe), FeedbackLog(home, recipe)
    if not dry_run:
        captures.rewrite(lambda each: _redacted_capture(each, redactor))
        feedback.rewrite(lambda each: redacted_feedback(each, redactor))
    yield from (log.database.path for log in (captures, feedback) if log.database.path.exists())


def _redacted_capture(capture: Capture, redactor: Redactor) -> Capture:
    messages, tools, (answer,) = redactor.chat(capture.messages, capture.tools, capture.answer)
    return capture.model_copy(update={"messages": messages, "tools": tools, "answer": answer})


def _others(home: Home, runs: Sequence[Invocation]) -> set[str]:
    return {path.name for path in home.recipes.glob("*/")} - {run.file.name for run in runs}


def _kept(home: Home, runs: Sequence[Invocation]) -> Iterator[Path]:
    """What other recipes use, and what the releases that redact as much were made from."""
    for name in _others(home, runs):
        for note in (home.recipes / name).glob(f"*{USED}"):
            yield home.store / note.stem / note.read_text("utf-8")
    wanted = {run.file.name: {*kinds_of(run.redaction)} for run in runs}
    for registry in map(Registry, home.releases.glob("*/")):
        for release in registry.rebuilt().releases:
            manner = manner_of(registry.folder(release.number))
            kinds = kinds_of(manner.answering.redaction if manner else None)
            if wanted.get(registry.root.name, set()) <= {*kinds}:
                yield from (home.store / kind / key for kind, key in release.entries.items())
