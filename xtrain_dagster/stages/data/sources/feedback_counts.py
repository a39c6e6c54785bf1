"""How much feedback a recipe has, without reading it: for the sensor, `status` and sweeps."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.base.home import Home
from xtrain_dagster.recipe.data import Source
from xtrain_dagster.recipe.load import RecipeFile
from xtrain_dagster.releases.receipt import read_receipt
from xtrain_dagster.stages.data.sources.feedback import Span, log_stamp
from xtrain_dagster.stages.data.sources.pinned import FEEDBACK, pin_name
from xtrain_dagster.stages.data.sources.served_recipe import Served, served_of
from xtrain_dagster.stages.data.sources.table import sources_of


class FeedbackCount(NamedTuple):
    recipe: str
    """The one that was served."""
    received: int
    waiting: int
    """The entries that came after those which the release's run read."""


def feedback_sources(file: RecipeFile, home: Home) -> Iterator[tuple[str, Source, Served]]:
    """Each with its field."""
    for field, _, spec in sources_of(file.recipe.data):
        if spec.source == "feedback":
            yield field, spec, served_of(spec, field, file, home)


def feedback_stamp(file: RecipeFile, home: Home) -> str | None:
    """Raises where a name is mistyped, or a log has lost entries."""
    stamps = [log_stamp(spec, served) for _, spec, served in feedback_sources(file, home)]
    return hash_value(stamps) if stamps else None


def entries_since(file: RecipeFile, home: Home, time: float) -> int:
    logs = (served for _, _, served in feedback_sources(file, home))
    return sum(max(0, each.last() - each.log.count_before(time)) for each in logs)


def feedback_counts(file: RecipeFile, home: Home, release: Path | None) -> list[FeedbackCount]:
    """For each log that the recipe reads, or else for its own."""
    sources = [(field, served) for field, _, served in feedback_sources(file, home)]
    pinned: Any = read_receipt(release).stages["source_rows"].ingredients.pinned if release else {}
    counts = []
    for field, served in sources or [("", Served(home, file.name))]:
        last, digest = served.last(), pinned.get(pin_name(field), {}).get(FEEDBACK, "")
        read = Span.of(digest).last if ":" in digest else 0
        counts.append(FeedbackCount(served.name, last, max(0, last - read)))
    return counts
