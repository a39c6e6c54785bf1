"""What a source holds: its rows, and those that wait for an answer."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial

from xtrain_dagster.apps.init.answers import refuse_placeholders
from xtrain_dagster.apps.init.ids import choose_id
from xtrain_dagster.apps.init.options import InitOptions
from xtrain_dagster.apps.init.recognition import Columns, named_columns, recognise, table_of
from xtrain_dagster.apps.init.sample import cause_at, parse_sample, reader_of_rows, take_sample
from xtrain_dagster.apps.init.waiting import (
    ENOUGH_ANSWERED,
    cannot_do_without,
    every_answered,
    waiting_rows,
    with_teacher,
)
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.numbers import first_few
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.stages.data.parse import (
    Parsed,
    ParseRules,
    describe,
    lack_of,
)
from xtrain_dagster.stages.data.row import Kind, Row


@dataclass(frozen=True)
class Survey:
    kind: Kind
    columns: Columns
    rows: list[Row]
    """A sample."""
    total: int
    dropped: dict[str, int]
    """About as many records as give no row, by reason."""
    files: list[str]
    file_types: list[str]
    formats: list[str]
    used: list[str]
    left_out: list[str]
    id_column: str | None
    why_no_id: str
    notices: tuple[str, ...]
    waiting: list[Row]
    """A sample of the prompts that have no answer, or of the passages."""
    total_waiting: int
    generate: str | None
    """What the teacher writes for those. Without it, they are among the dropped."""
    every_row: Callable[[], Iterator[Row]] | None
    """Reads the source again. None where the sample is all of it."""
    has_unread_documents: bool = False


def survey(invocation: Invocation, place: str, options: InitOptions) -> Survey:
    """What `options` do not say is worked out."""
    sampled = cache(partial(take_sample, invocation))  # Each reads the whole source.
    kind, columns = options.kind, named_columns(options)
    if not sampled(kind or "conversation", tuple(columns.values())).records:
        raise UsageError(f"{place} has no rows.")
    if not columns:
        kind, columns = recognise(sampled, place, options)
    kind = kind or ("text" if "text" in columns else "conversation")
    columns = {} if columns == {"text": "text"} else columns
    # Once more, because the kind decides which files are read, and the columns find the header.
    sample = sampled(kind, tuple(columns.values()))
    rules = ParseRules(kind=kind, columns={str(ours): theirs for ours, theirs in columns.items()})
    allowed = invocation.recipe.data.max_invalid_fraction
    parsed, waiting, generate = parse_sample(sample, rules), [], None
    if kind == "conversation":
        waiting = waiting_rows(parse_sample(sample, with_teacher(rules)))
        if options.wants_teacher or cannot_do_without(parsed, waiting, allowed):
            sample, rules = sampled("prompts", tuple(columns.values())), with_teacher(rules)
            parsed = parse_sample(sample, rules)
            waiting = waiting_rows(parsed)
            generate = "answers" if waiting else None
    rows = _rows(parsed, place, kind, allowed, partial(cause_at, sample=sample, rules=rules))
    scale = sample.total / len(sample.records)
    total = round(len(rows) * scale)
    if generate and scale > 1 and len(rows) < ENOUGH_ANSWERED:
        rows = every_answered(sample, rules)
        total = len(rows)
    refuse_placeholders(rows, place)
    table, blank = table_of(sample)
    for name in columns.values():
        lacking = (lack_of(name) in str(each.detail).split("\n") for _, each in parsed if each.row)
        if all(lacking) and name not in (*blank, *(each.name for each in table)):
            names = first_few([*(each.name for each in table), *blank])
            raise UsageError(f"{place} has no column {name}, only {names}.")
    id_column, why_no_id = choose_id(table, sample, rules)
    rules = replace(rules, id_column=id_column)
    seen = [each for _, _, record in sample.records if (each := describe(record, rules))]
    dropped = Counter(each.reason for _, each in parsed if not each.row)
    notices = sample.notices
    turns = [turn for row in (*rows, *waiting) for turn in row.messages]
    if columns and any(turn["role"] == "system" for turn in turns):
        notices += ("A column named system gives the system prompt. Rename it if it is none.",)
    return Survey(
        kind=kind,
        columns=columns,
        rows=rows,
        total=total,
        dropped={str(reason): round(count * scale) for reason, count in dropped.most_common()},
        files=list(sample.files),
        file_types=sorted({suffix[1:].upper() for suffix in sample.files.values() if suffix}),
        formats=[name for name, _ in Counter(each.format for each in seen).most_common()],
        used=[*dict.fromkeys(name for each in seen for name in each.used if name != id_column)],
        left_out=[*dict.fromkeys(name for each in seen for name in each.left_out)],
        id_column=id_column,
        why_no_id=why_no_id,
        notices=notices,
        waiting=waiting,
        total_waiting=round(len(waiting) * scale),
        generate=generate,
        every_row=reader_of_rows(sample, rules),
    )


def _rows(
    parsed: list[tuple[str, Parsed]],
    place: str,
    kind: Kind,
    allowed: float,
    cause: Callable[[str, Parsed], str],
) -> list[Row]:
    invalid = [(file, each) for file, each in parsed if each.reason == "invalid"]
    if len(invalid) > allowed * len(parsed):
        file, first = min(invalid, key=lambda found: (found[0], found[1].line))
        raise UsageError(
            f"{len(invalid) / len(parsed):.0%} of {place} cannot be read as {kind} data. "
            f"{cause(file, first)}."
        )
    if not any(each.row for _, each in parsed):
        raise UsageError(f"{place} has no row to learn from. {cause(*parsed[0])}.")
    return [each.as_row() for _, each in parsed if not each.reason]
