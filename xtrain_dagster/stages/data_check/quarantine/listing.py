"""The rows of today's files that are set aside, found outside a run."""

from collections.abc import Iterator
from contextlib import suppress

from xtrain_dagster.base.home import Home
from xtrain_dagster.core.stage import Silence
from xtrain_dagster.stages.data.excluded_hashes import Exclusions
from xtrain_dagster.stages.data.ingest import parse_sources
from xtrain_dagster.stages.data.quarantine.record import LeftOut
from xtrain_dagster.stages.data.quarantine_pins import file_by_file
from xtrain_dagster.stages.data.quarantine_rows import set_aside
from xtrain_dagster.stages.data.refusals import UnreadableFileError
from xtrain_dagster.stages.data.sources.pinned import SourcePins
from xtrain_dagster.store.store import Store


def rows_left_out(pins: SourcePins, recipe: str, home: Home) -> Iterator[LeftOut]:
    """A file that cannot be read, and that no run has met yet, is passed over."""
    if not pins.quarantine.entries:
        return
    store, exclusions = Store(home.store), Exclusions.of(home, recipe, pins.excluded)
    try:
        read = parse_sources(pins, store, exclusions, Silence())
    except UnreadableFileError:
        read = []
        for source in (*file_by_file(pins), *(each for each in pins.sources if each.is_feedback)):
            with suppress(UnreadableFileError):
                alone = pins.model_copy(update={"sources": (source,)})
                read += parse_sources(alone, store, Exclusions.of(home, recipe, ()), Silence())
    set_aside(read, pins)
    yield from (each for file in read for each in file.left_out)
