"""A cause may quote only the start of a value, which then cannot be told for one."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from xtrain_dagster.personal_data.redactor import Redactor
from xtrain_dagster.stages.data.parse import Parsed, ParseRules, as_object, parse_record
from xtrain_dagster.stages.data.values import BadFileError, BadRowError


def cause_without_values(
    invalid: Parsed, record: Any, rules: ParseRules, redactor: Redactor
) -> str | None:
    """Why the same record is invalid once it is redacted."""
    with suppress(BadRowError, BadFileError):
        given = as_object(record)
        if transform := rules.transform:
            rules = replace(rules, transform=lambda row: redactor.value(transform(row)))
        else:
            given = redactor.value(given)
        if (again := parse_record(invalid.line, given, rules)[0]).reason == "invalid":
            return again.detail
    return invalid.detail
