"""What kind of data a source holds, and under which columns."""

import random
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from xtrain_dagster.apps.init.columns import Values, guess_columns, has_no_header, tabulate
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.recipe.data import Column
from xtrain_dagster.stages.data.kinds import USUAL_COLUMNS
from xtrain_dagster.stages.data.parse import Parsed, ParseRules, as_object, parse_record
from xtrain_dagster.stages.data.readers.record import Hints
from xtrain_dagster.stages.data.row import Kind, Row, load_row
from xtrain_dagster.stages.data.sources.table import SOURCES, address_field
from xtrain_dagster.stages.data.values import BadFileError, BadRowError

SAMPLE_SIZE, MOST_READ = 3000, 1_000_000
# A pair would also pass as feedback, and feedback as a conversation, at the loss of its label.
BY_NAME: tuple[Kind, ...] = ("preference", "feedback", "conversation")
Columns = dict[Column, str]


@dataclass
class _Sample:
    records: list[tuple[str, int, Any]]
    """Each with its file and its line."""
    total: int
    """The records read, of which these are a sample."""
    notices: tuple[str, ...]


@dataclass(frozen=True)
class Survey:
    kind: Kind
    columns: Columns
    rows: list[Row]
    """A sample."""
    total: int
    notices: tuple[str, ...]


def survey(invocation: Invocation, place: str, kind: Kind | None, columns: Columns) -> Survey:
    """`kind` and `columns` are what the user has said. The rest is worked out."""
    sampled = cache(partial(_take_sample, invocation))  # Each reads the whole source.
    sample = sampled(kind or "conversation", tuple(columns.values()))
    if not sample.records:
        raise UsageError(f"{place} has no rows.")
    if not columns:
        if fitting := [k for k in ([kind] if kind else BY_NAME) if _fits(sample, k)]:
            kind = fitting[0]
        elif kind in ("preference", "feedback"):
            raise UsageError(f"{place} is not {kind} data, which has {USUAL_COLUMNS[kind]}.")
        else:
            table = _table(sample)
            # Conversations that do not parse are faulty ones, and must not pass for prose.
            if not any(each.holds_turns for each in table):
                if has_no_header(table):
                    table = _table(sampled("conversation", ("0",)))
                columns = guess_columns(table, place)
    kind = kind or ("text" if "text" in columns else "conversation")
    columns = {} if columns == {"text": "text"} else columns
    # Once more, because the kind decides which files are read, and the columns find the header.
    sample = sampled(kind, tuple(columns.values()))
    parsed = _parse(sample, kind, columns)
    invalid = [(file, each) for file, each in parsed if each.reason == "invalid"]
    if len(invalid) > invocation.recipe.data.max_invalid_fraction * len(parsed):
        file, first = min(invalid, key=lambda found: (found[0], found[1].line))
        raise UsageError(
            f"{len(invalid) / len(parsed):.0%} of {place} cannot be read as {kind} data. "
            f"{file}:{first.line}: {first.detail}."
        )
    rows = [load_row(each.id, each.row) for _, each in parsed if each.id and each.row]
    total = round(sample.total * len(rows) / len(sample.records))
    notices = sample.notices
    if columns and any(turn["role"] == "system" for row in rows for turn in row.messages):
        notices += ("A column named system gives the system prompt. Rename it if it is none.",)
    return Survey(kind, columns, rows, total, notices)


def _take_sample(invocation: Invocation, kind: Kind, columns: tuple[str, ...]) -> _Sample:
    """An even one, and not the first rows: files are often sorted by their label or their date."""
    spec, hints, draw = invocation.recipe.data, Hints(columns=columns), random.Random(0)
    source = SOURCES[spec.source]
    listing = source.pin(spec, address_field("data", "own", spec), invocation, kind)
    sample = _Sample([], 0, listing.notices)
    for item in listing.items:
        try:
            for line, record in source.records(item, spec, hints, invocation.store):
                sample.total += 1
                if sample.total <= SAMPLE_SIZE:
                    sample.records.append((item.name, line, record))
                elif (at := draw.randrange(sample.total)) < SAMPLE_SIZE:
                    sample.records[at] = (item.name, line, record)
                if sample.total == MOST_READ:
                    return sample
        except BadFileError as error:
            raise UsageError(error.at(item.name)) from None
    return sample


def _parse(sample: _Sample, kind: Kind, columns: Columns) -> list[tuple[str, Parsed]]:
    rules = ParseRules(kind=kind, columns={str(ours): theirs for ours, theirs in columns.items()})
    parsed = []
    for file, line, record in sample.records:
        try:
            parsed += [(file, each) for each in parse_record(line, record, rules)]
        except BadFileError as error:
            raise UsageError(error.at(file)) from None
    return parsed


def _fits(sample: _Sample, kind: Kind) -> bool:
    parsed = _parse(sample, kind, {})
    return sum(each.row is not None for _, each in parsed) > len(parsed) / 2


def _table(sample: _Sample) -> list[Values]:
    records: list[dict[str, Any]] = []
    problems = []
    for file, line, record in sample.records:
        try:
            records.append(as_object(record))
        except BadRowError as error:
            problems.append(f"{file}:{line}: {error}.")
    if len(problems) > len(records):
        raise UsageError(problems[0])
    try:
        return tabulate(records)
    except BadRowError:
        raise UsageError(f"{sample.records[0][0]} holds values that are not text.") from None
