"""The prompts that wait for an answer, read as a run with a teacher reads them."""

from collections import Counter
from dataclasses import replace

from xtrain_dagster.apps.init.columns import OUTPUTS, Values, useful_columns
from xtrain_dagster.apps.init.sample import SourceSample, parse_sample
from xtrain_dagster.stages.data.columns import ANY_REPLY, KNOWN, PROMPT
from xtrain_dagster.stages.data.parse import Parsed, ParseRules, parse_record
from xtrain_dagster.stages.data.row import Row
from xtrain_dagster.stages.data.values import column_name
from xtrain_dagster.stages.data.written import UNANSWERED
from xtrain_dagster.stages.data_check.losses import MOST_LOST

FEWEST_PROMPTS = 20
ENOUGH_ANSWERED = 100
"""A sample with fewer may have missed a label, or all the answered rows."""


def with_teacher(rules: ParseRules) -> ParseRules:
    return replace(rules, generate="answers")


def waits_by_name(sample: SourceSample, table: list[Values], blank: list[str]) -> bool:
    """Whether the prompts have their usual names, and no other column may be for answers."""
    parsed = parse_sample(sample, with_teacher(ParseRules("conversation")))
    reasons = Counter(each.reason for _, each in parsed)
    if reasons[None] + reasons[UNANSWERED] <= reasons.total() / 2:
        return False
    if reasons[None] or any(column_name(name) in ANY_REPLY for name in blank):
        return True
    if any(each.holds_turns for each in table):
        return True
    useful = {column_name(each.name) for each in useful_columns(table)}
    names = [*blank, *(each.name for each in table)]
    may_be_answers = any(OUTPUTS & {*Values(name, []).words} for name in names)
    return useful <= KNOWN and not useful.isdisjoint(PROMPT) and not may_be_answers


def waiting_rows(parsed: list[tuple[str, Parsed]]) -> list[Row]:
    return [each.as_row() for _, each in parsed if each.reason == UNANSWERED]


def cannot_do_without(alone: list[tuple[str, Parsed]], waiting: list[Row], allowed: float) -> bool:
    """Whether a run would stop with no teacher. `allowed` is `data.max_invalid_fraction`."""
    # A chat that has had a reply is of use without its last one.
    lost = sum(all(turn["role"] != "assistant" for turn in row.messages) for row in waiting)
    reasons = Counter(each.reason for _, each in alone)
    return (
        reasons[None] < FEWEST_PROMPTS
        or min(lost, reasons["invalid"]) > allowed * len(alone)
        or lost > MOST_LOST * len(alone)
    )


def every_answered(sample: SourceSample, rules: ParseRules) -> list[Row]:
    return [
        each.as_row()
        for _, line, record in sample.every_record()
        for each in parse_record(line, record, rules)
        if not each.reason
    ]
