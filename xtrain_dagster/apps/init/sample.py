"""An even sample of a source's records, read as a run would read them."""

import random
from dataclasses import dataclass
from typing import Any, NamedTuple

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.stages.data.readers.record import Hints
from xtrain_dagster.stages.data.row import Kind
from xtrain_dagster.stages.data.sources.table import SOURCES, address_field
from xtrain_dagster.stages.data.values import BadFileError

SIZE = 3000
MOST_READ = 1_000_000


class Sampled(NamedTuple):
    file: str
    line: int
    record: Any


@dataclass(frozen=True)
class Sample:
    records: list[Sampled]
    total: int
    """The records read, of which these are a sample."""
    notices: tuple[str, ...]


def take_sample(invocation: Invocation, kind: Kind, columns: tuple[str, ...] = ()) -> Sample:
    """Not the first rows: files are often sorted by their label or their date."""
    spec, draw = invocation.recipe.data, random.Random(0)
    source = SOURCES[spec.source]
    listing = source.pin(spec, address_field("data", "own", spec), invocation, kind)
    kept: list[Sampled] = []
    total = 0
    for item in listing.items:
        try:
            for line, record in source.records(
                item, spec, Hints(columns=columns), invocation.store
            ):
                total += 1
                if len(kept) < SIZE:
                    kept.append(Sampled(item.name, line, record))
                elif (place := draw.randrange(total)) < SIZE:
                    kept[place] = Sampled(item.name, line, record)
                if total == MOST_READ:
                    return Sample(kept, total, listing.notices)
        except BadFileError as error:
            raise UsageError(error.at(item.name)) from None
    return Sample(kept, total, listing.notices)
