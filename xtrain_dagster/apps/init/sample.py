"""An even sample of a source's records."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from xtrain_dagster.apps.init.extraction import EVERY_KIND
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.numbers import first_few
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.stages.data.parse import Parsed, ParseRules, parse_record
from xtrain_dagster.stages.data.readers.record import Hints
from xtrain_dagster.stages.data.redacting.causes import cause_without_values
from xtrain_dagster.stages.data.row import Row
from xtrain_dagster.stages.data.sources.pinned import Wanted
from xtrain_dagster.stages.data.sources.table import SOURCES, address_field
from xtrain_dagster.stages.data.values import BadFileError

SAMPLE_SIZE, MOST_READ = 3000, 1_000_000
Placed = tuple[str, int, Any]
"""A record's file, its line, and the record."""


@dataclass(frozen=True)
class SourceSample:
    records: list[Placed]
    total: int
    """The records read, of which these are a sample."""
    files: dict[str, str]
    """Each one's name, and the type that it was read as."""
    notices: tuple[str, ...]
    read_again: Callable[[], Iterator[Placed]]

    def every_record(self) -> Iterator[Placed]:
        return iter(self.records) if len(self.records) == self.total else self.read_again()


def take_sample(invocation: Invocation, kind: Wanted, columns: tuple[str, ...]) -> SourceSample:
    """Not the first rows: files are often sorted by their label or their date."""
    spec, draw = invocation.recipe.data, random.Random(0)
    source = SOURCES[spec.source]
    listing = source.pin(spec, address_field("data", "own", spec), invocation, kind)
    files = {item.name: "" for item in listing.items}
    unread: dict[str, None] = {}

    def read() -> Iterator[Placed]:
        for item in listing.items:
            parts: list[str] = []
            types: list[str] = []
            hints = Hints(
                spec.split,
                columns,
                passages=kind == "documents",
                may_lack_answers=kind == "prompts",
                leave_out=parts.append,
                read_as=types.append,
            )
            try:
                for line, record in source.records(item, spec, hints, invocation.store):
                    files[item.name] = types[0] if types else ""
                    yield item.name, line, record
            except BadFileError as error:
                raise UsageError(error.at(item.name)) from None
            unread.update(dict.fromkeys(f"{part} in {item.name}" for part in parts))

    records: list[Placed] = []
    total = 0
    for total, placed in enumerate(islice(read(), MOST_READ), 1):
        if total <= SAMPLE_SIZE:
            records.append(placed)
        elif (at := draw.randrange(total)) < SAMPLE_SIZE:
            records[at] = placed
    notices = listing.notices
    if unread:
        notices += (f"Not read: {first_few([*unread])}.",)
    return SourceSample(records, total, files, notices, read)


def parse_sample(sample: SourceSample, rules: ParseRules) -> list[tuple[str, Parsed]]:
    """Each with its file's name."""
    parsed = []
    for file, line, record in sample.records:
        try:
            parsed += [(file, each) for each in parse_record(line, record, rules)]
        except BadFileError as error:
            raise UsageError(error.at(file)) from None
    return parsed


def cause_at(file: str, dropped: Parsed, sample: SourceSample, rules: ParseRules) -> str:
    """With its place, and without the start of a personal value."""
    record = next(each for *place, each in sample.records if place == [file, dropped.line])
    return f"{file}:{dropped.line}: {cause_without_values(dropped, record, rules, EVERY_KIND)}"


def reader_of_rows(sample: SourceSample, rules: ParseRules) -> Callable[[], Iterator[Row]] | None:
    """Of all rows, answered or not. None where the sample has them all."""

    def read() -> Iterator[Row]:
        for file, line, record in sample.read_again():
            try:
                yield from (each.as_row() for each in parse_record(line, record, rules) if each.row)
            except BadFileError as error:
                raise UsageError(error.at(file)) from None

    return read if len(sample.records) < sample.total else None
