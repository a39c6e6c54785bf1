"""A whole file as rows, for test sets, where no row may go missing."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.personal_data.redactor import Redactor
from xtrain_dagster.stages.data.parse import Parsed, ParseRules, Transform, lack_of, parse_record
from xtrain_dagster.stages.data.readers.file import read_records
from xtrain_dagster.stages.data.readers.record import Hints
from xtrain_dagster.stages.data.redacting.causes import cause_without_values
from xtrain_dagster.stages.data.schema_rows import RESPELT, SchemaRows
from xtrain_dagster.stages.data.values import BadFileError


def read_parsed(
    path: Path,
    columns: Mapping[Any, str] | None = None,
    transform: Transform | None = None,
    slices: tuple[str, ...] = (),
    leave_out: Callable[[str], None] = lambda part: None,
    schema: SchemaRows | None = None,
    *,
    prompts: bool = False,
    redactor: Redactor | None = None,
) -> list[Parsed]:
    """Each row as the kind it fits best. `columns` applies to the rows that have them.

    A row that `transform` drops or cannot read stays as it is written, with no `raw_prompt`.
    `leave_out` hears of each part of the file that is not read: a sheet, a column, a last turn.
    With `prompts`, a record without an answer is a row of the kind `prompt`.
    `redactor` is only for the cause of an invalid row.
    """
    hints = Hints(split="test", columns=tuple((columns or {}).values()), leave_out=leave_out)
    rules, rows = ParseRules(columns=columns or {}, slices=slices, schema=schema), []
    if prompts:
        hints, rules = replace(hints, may_lack_answers=True), replace(rules, generate="answers")
    try:
        with path.open("rb", buffering=0) as file:
            for line, record in read_records(file, path.name, hints):
                parsed = _transformed(line, record, replace(rules, transform=transform))
                for each in parsed or parse_record(line, record, rules):
                    if each.id is None or each.row is None:
                        cause = redactor and cause_without_values(each, record, rules, redactor)
                        raise BadFileError(
                            f"{cause or each.detail}. Mend or remove this row.", line
                        )
                    rows.append(each)
    except BadFileError as error:
        raise UsageError(error.at(str(path))) from None
    except OSError as error:
        raise UsageError(f"{path}: cannot be read: {error.strerror}.") from None
    details = dict.fromkeys(name for each in rows for name in (each.detail or "").splitlines())
    for name in details:
        if name not in (RESPELT, *map(lack_of, hints.columns)):
            leave_out(name)
    return rows


def _transformed(line: int, record: Any, rules: ParseRules) -> list[Parsed]:
    if rules.transform and isinstance(record, dict | list | str):
        with suppress(BadFileError):
            parsed = parse_record(line, deepcopy(record), rules)
            return parsed if all(each.row for each in parsed) else []
    return []
