"""Which kind of rows a source holds, and under which columns."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from xtrain_dagster.apps.init.answers import unanswered_columns
from xtrain_dagster.apps.init.columns import (
    INPUTS,
    OUTPUTS,
    Values,
    guess_columns,
    has_no_header,
    tabulate,
)
from xtrain_dagster.apps.init.options import InitOptions
from xtrain_dagster.apps.init.sample import SourceSample, parse_sample
from xtrain_dagster.apps.init.waiting import (
    waits_by_name,
)
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.recipe.data import Column
from xtrain_dagster.stages.data.columns import Fields
from xtrain_dagster.stages.data.kinds import USUAL_COLUMNS
from xtrain_dagster.stages.data.parse import (
    ParseRules,
    as_object,
)
from xtrain_dagster.stages.data.readers.suffixes import PROSE
from xtrain_dagster.stages.data.row import Kind
from xtrain_dagster.stages.data.sources.pinned import Wanted
from xtrain_dagster.stages.data.values import BadRowError, column_name, parsed_or_text
from xtrain_dagster.stages.data.vendors.table import translate

# A pair would also pass as feedback, and feedback as a conversation, at the loss of its label.
BY_NAME: tuple[Kind, ...] = ("preference", "feedback", "conversation")
Columns = dict[Column, str]
Sampler = Callable[[Wanted, tuple[str, ...]], SourceSample]


def named_columns(options: InitOptions) -> Columns:
    is_text = options.kind == "text"
    if options.input and options.output and not is_text:
        return {"input": options.input, "output": options.output}
    if options.input and not options.output and is_text:
        return {"text": options.input}
    if options.input and not options.output and (options.wants_teacher or options.labels):
        return {"input": options.input}
    if options.input or options.output:
        raise UsageError(
            "Give --input and --output together. --input alone is for prompts, with --generate "
            "answers, or for documents, with --method cpt."
        )
    return {}


def recognise(sampled: Sampler, place: str, options: InitOptions) -> tuple[Kind | None, Columns]:
    kind = options.kind
    sample = sampled(kind or "conversation", ())
    for each in [kind] if kind else BY_NAME:
        if _fits(sample, each):
            return each, {}
    if kind in ("preference", "feedback"):
        raise UsageError(f"{place} is not {kind} data, which has {USUAL_COLUMNS[kind]}.")
    may_wait = kind in (None, "conversation")
    is_list = may_wait and _is_a_list(sample, sampled)
    if is_list:
        sample = sampled("prompts", ())
    if (
        may_wait
        and {".csv", ".tsv", ".xlsx"} & {*sample.files.values()}
        and not _names_both(sample)
    ):
        # Where most rows fill one cell, a title above the header looks like a row of the table.
        by_names = sampled("conversation", (*INPUTS, *OUTPUTS))
        sample = by_names if _names_both(by_names) else sample
    table, blank = table_of(sample)
    if may_wait and waits_by_name(sample, table, blank):
        return "conversation", {}
    # Conversations that do not parse are faulty ones, and must not pass for prose.
    if any(each.holds_turns for each in table) or _is_a_vendors(sample, table):
        if _fits(sample, "prompt"):
            return kind or "prompt", {}
        return kind, {}
    if has_no_header(table):
        table, blank = table_of(sampled("prompts" if is_list else "conversation", ("0",)))
    if kind != "text":
        is_prose = {*sample.files.values()} <= {*PROSE} or any(c.is_document for c in table)
        wanted = bool(options.generate or options.labels or (options.teacher and not is_prose))
        if columns := unanswered_columns(table, blank, place, wanted=wanted):
            return kind, columns
    return kind, guess_columns(table, place)


def _is_a_list(sample: SourceSample, sampled: Sampler) -> bool:
    """One column, in which a comma may be part of the text, or strings in JSON."""
    first = sample.records[0][2]
    is_object = isinstance(parsed_or_text(first), dict)
    if is_object and ".csv" not in sample.files.values():
        return False
    records = sampled("prompts", ()).records
    return all(isinstance(record, dict) and len(record) == 1 for _, _, record in records)


def _names_both(sample: SourceSample) -> bool:
    """Whether the header has a usual name for the prompts, and one for the answers."""
    first = next((record for _, _, record in sample.records if isinstance(record, dict)), {})
    names = set(map(column_name, first))
    return bool(names & INPUTS and names & OUTPUTS)


def _is_a_vendors(sample: SourceSample, table: list[Values]) -> bool:
    """Mapped columns would switch the vendor's reader off, and train on its raw JSON."""
    if not any(text.startswith(("[", "{")) for each in table for text in each.texts[:20]):
        return False
    count = 0
    for _, _, record in sample.records:
        try:
            translate(fields := Fields(as_object(record)))
            count += bool(fields.formats)
        except BadRowError:
            count += 1
    return count > len(sample.records) / 2


def _fits(sample: SourceSample, kind: Kind) -> bool:
    reasons = Counter(each.reason for _, each in parse_sample(sample, ParseRules(kind)))
    if kind == "conversation":  # Rows that still await their answer have the right columns.
        del reasons["empty"]
    return reasons[None] > reasons.total() / 2


def table_of(sample: SourceSample) -> tuple[list[Values], list[str]]:
    """The columns that hold text, and the names of those that hold nothing."""
    records: list[dict[str, Any]] = []
    problems = []
    for file, line, record in sample.records:
        try:
            records.append(as_object(record))
        except BadRowError as error:
            problems.append(f"{file}:{line}: {error}.")
    if len(problems) > len(records):
        raise UsageError(problems[0])
    table = tabulate(records)
    return [each for each in table if each.texts], [each.name for each in table if not each.texts]
