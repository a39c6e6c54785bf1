"""What people have said of a recipe's answers, up to the entry that was newest as the run began."""

import hashlib
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from xtrain_dagster.base.errors import TransientError, UsageError
from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.base.home import Home
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.recipe.data import Source
from xtrain_dagster.recipe.load import RecipeFile
from xtrain_dagster.recipe.schema import Recipe
from xtrain_dagster.stages.data.readers.record import Hints, Records
from xtrain_dagster.stages.data.sources.pinned import (
    FEEDBACK,
    Listing,
    SourceFile,
    Wanted,
)
from xtrain_dagster.stages.data.sources.served_recipe import Served, served_of
from xtrain_dagster.store.store import Store
from xtrain_dagster.traffic.feedback import FeedbackLog, Logged

FIELDS = ("feedback_of", "window_days")
PIECES = (4096, 64)
"""Entries are parsed and cached in pieces of these sizes, so that a new one costs only a few."""
DAY = 86400


class Entry(NamedTuple):
    logged: Logged
    has_aged: bool


class Span(NamedTuple):
    """It begins a digest, so that exactly these entries can be read again from a longer log."""

    after: int
    last: int
    aged_until: float
    """The time of its newest entry that lies outside `window_days`, or 0."""

    @classmethod
    def of(cls, digest: str) -> "Span":
        after, last, aged_until, _ = digest.split(":")
        return cls(int(after), int(last), float(aged_until))

    def digest(self, content: str) -> str:
        return f"{self.after}:{self.last}:{self.aged_until!r}:{content}"


def pin(spec: Source, field: str, invocation: Invocation, kind: Wanted) -> Listing:
    source = field.rpartition(".")[0]
    served = served_of(spec, source, invocation.file, invocation.home)
    notices, last = check_use(source, invocation.recipe), served.last()
    if not last and source == "data":
        raise UsageError(
            f"data: {served.name} has no feedback yet. Serve it with serve.capture: true, or put "
            "the feedback in data.mix beside rows to begin with."
        )
    since = time.time() - spec.window_days * DAY if spec.window_days else 0
    listing = _listing(served.log, Span(0, last, since))
    served.note_read(last)
    return listing.model_copy(update={"notices": notices})


def stamp(spec: Source, field: str, file: RecipeFile, kind: Wanted) -> object:
    """The log lies in the home, and has a stamp of its own: `log_stamp`."""
    return spec.feedback_of


def records(item: SourceFile, spec: Source, hints: Hints, store: Store) -> Records:
    span, path = Span.of(item.digest), Path(item.location)
    log = FeedbackLog(Home(path.parents[2]), path.parent.name)
    entries = [*log.logged(span.after, span.last)]
    if _piece(entries, span.aged_until, log).digest != item.digest:
        raise TransientError(f"{path} changed during the run. Run it again.")
    yield from ((each.number, Entry(each, each.at <= span.aged_until)) for each in entries)


def log_stamp(spec: Source, served: Served) -> object:
    """Ageing changes it once a day at most, or steady feedback would start runs for ever after."""
    if not spec.window_days:
        return served.last()
    today = time.time() // DAY * DAY
    return [served.last(), served.log.count_before(today - spec.window_days * DAY)]


def as_released(spec: Source, source: str, digests: Any, recipe: str, home: Home) -> Listing:
    """The entries that a release of `recipe` was made from, by its receipt's `digests`."""
    if not (digest := digests.get(FEEDBACK)):
        return Listing(items=())
    span, log = Span.of(digest), Served.named(spec, recipe, home).log
    if log.last() < span.last or (listing := _listing(log, span)).whole != digest:
        raise UsageError(f"{source}: {log.database.path} has changed or is gone.")
    return listing


def described(digest: str) -> str:
    """For a model's card. The digest is empty where there was no feedback."""
    count = Span.of(digest).last if digest else 0
    return f"Feedback on served answers ({count:,} entries), hashed in the receipt"


def check_use(source: str, recipe: Recipe) -> tuple[str, ...]:
    """Refuses what feedback cannot do, and gives notices."""
    if recipe.train.method.kind == "cpt":
        raise UsageError(f"{source}: feedback is on answers, and cpt trains on plain text.")
    if recipe.train.train_on_input:
        raise UsageError(
            "train.train_on_input would learn a captured chat's earlier replies, which nobody "
            f"rated. Remove it, or the feedback in {source}."
        )
    data = recipe.data
    given = [f"data.{name}" for name in ("columns", "transform") if getattr(data, name)]
    if source != "data" or not given:
        return ()
    why = "Feedback holds prompts as the model saw them"
    if not (data.eval_path or recipe.predict or any(suite.path for suite in recipe.eval.suites)):
        raise UsageError(f"{given[0]}: {why}, and the recipe reads no other rows. Remove it.")
    return (f"{why}, so {' and '.join(given)} applied only to the recipe's other files.",)


def _listing(log: FeedbackLog, span: Span) -> Listing:
    items = tuple(
        _piece([*log.logged(after, last)], span.aged_until, log) for after, last in _cuts(span.last)
    )
    digests = [item.digest for item in items]
    aged_until = max((Span.of(each).aged_until for each in digests), default=0.0)
    return Listing(items=items, whole=Span(0, span.last, aged_until).digest(hash_value(digests)))


def _cuts(last: int) -> Iterator[tuple[int, int]]:
    after = 0
    for size in PIECES:
        while after + size <= last:
            yield after, (after := after + size)
    if after < last:
        yield after, last


def _piece(entries: Sequence[Logged], since: float, log: FeedbackLog) -> SourceFile:
    content = b"\n".join(each.record or each.id.encode() for each in entries)
    aged_until = max((each.at for each in entries if each.at <= since), default=0.0)
    span = Span(entries[0].number - 1, entries[-1].number, aged_until)
    digest = span.digest(hashlib.sha256(content).hexdigest())
    return SourceFile(
        name=FEEDBACK, location=str(log.database.path), digest=digest, bytes=len(content)
    )
