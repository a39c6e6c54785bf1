"""Records to rows. Every record comes out, as a row or with the reason that it is not one."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

from xtrain_dagster.recipe.data import Generate
from xtrain_dagster.stages.data.columns import Fields, named_fields
from xtrain_dagster.stages.data.formats import WrongKindError, read_row
from xtrain_dagster.stages.data.readers.record import Passage
from xtrain_dagster.stages.data.row import Kind, Row, content_id, dump_row, load_row
from xtrain_dagster.stages.data.schema_rows import RESPELT, SchemaRows
from xtrain_dagster.stages.data.unanswered import (
    ANSWERS,
    UNANSWERED_TOO,
    read_unanswered,
    with_blank_answer,
)
from xtrain_dagster.stages.data.values import (
    MAX_ROW_BYTES,
    BadFileError,
    BadRowError,
    as_text,
    column_name,
    is_blank,
    parse_json,
    too_large,
)
from xtrain_dagster.stages.data.vendors.naming import format_name
from xtrain_dagster.stages.data.wording import answer_text, fingerprint, prompt_text
from xtrain_dagster.stages.data.written import NO_COLUMN, UNANSWERED

Transform = Callable[[dict[str, Any]], Any]


@dataclass(frozen=True)
class ParseRules:
    kind: Kind | None = None
    """None takes each row as the kind it fits best."""
    columns: Mapping[str, str] = field(default_factory=dict)
    system_prompt: str | None = None
    id_column: str | None = None
    transform: Transform | None = None
    slices: tuple[str, ...] = ()
    """Columns whose values are kept beside the row."""
    schema: SchemaRows | None = None
    generate: Generate | None = None
    """Under it, a record that waits for the teacher keeps its row."""


class Parsed(NamedTuple):
    line: int
    id: str | None = None
    row: str | None = None
    """As JSON. A dropped record has none, so nothing of it is stored."""
    key: int | None = None
    """A hash of the value in `data.id_column`."""
    prompt: int | None = None
    """A hash of the normalised prompt."""
    reason: str | None = None
    detail: str | None = None
    """Why it was dropped. For a row that is kept: what was left out or lacking, one name a line."""
    found: str | None = None
    """For a record that fits no form of the wanted kind: the kind it does fit, or "unknown"."""
    answer: int | None = None
    """A hash of the reply."""
    raw_prompt: int | None = None
    """`prompt` as it was before `data.transform`. None where there is no transform."""
    raw_answer: int | None = None
    slices: str | None = None
    """The values of `ParseRules.slices`, as a JSON object."""
    teacher: str | None = None
    """The model that wrote its answer."""
    made_from: str | None = None
    """For a written row, the id of the prompt or the passage that the teacher was given."""
    passage: str | None = None
    """For a written question, the part of the document that it is about."""

    @property
    def slice_values(self) -> dict[str, str]:
        return json.loads(self.slices or "{}")

    def as_row(self) -> Row:
        assert self.row is not None, "it was not dropped"
        return load_row(str(self.id), self.row)


def parse_record(line: int, record: Any, rules: ParseRules) -> list[Parsed]:
    key = None
    try:
        if isinstance(record, Passage):
            passage = Row("", "text", text=record.text)
            title = record.title if line == 1 else None  # It is erased with the first passage.
            return [with_row(Parsed(line, reason=UNANSWERED), passage, title)]
        given = as_object(record)
        name = _name_of(given, rules.id_column)
        key = fingerprint(name) if name else None
        values = _values_of(given, rules.slices)
        raw: tuple[int | None, int | None] = (None, None)
        written = [*given] if rules.transform else []
        if rules.transform:
            raw = _before_transform(given, rules)
            if (given := _transformed(given, rules.transform, rules)) is None:
                detail = "data.transform dropped it"
                return [Parsed(line, key=key, reason="filtered", detail=detail)]
            values |= _values_of(given, rules.slices)
        fields, rows, waits = _read(given, rules, rules.system_prompt)
        details = [*_left_out(fields, rules), *_lacking(fields, written, rules)]
        if rules.schema and (held := [_held(row, rules.schema, waits) for row in rows]) != rows:
            rows, details = held, [*details, RESPELT]
        left_out = "\n".join(details) or None
        slices = json.dumps(values) if values else None
        start = Parsed(line, key=key, raw_prompt=raw[0], raw_answer=raw[1], slices=slices)
        if waits:
            is_absent = named_fields(given, rules.columns).keys().isdisjoint(ANSWERS)
            start = start._replace(reason=UNANSWERED, found=NO_COLUMN if is_absent else None)
        return [with_row(start, row, left_out) for row in rows]
    except WrongKindError as error:
        detail, found = _wrong_kind(given, error.found, rules), error.found or "unknown"
        return [Parsed(line, key=key, reason="invalid", detail=detail, found=found)]
    except BadRowError as error:
        # With its key, since a record that is blanked must still replace its older versions.
        return [Parsed(line, key=key, reason=error.reason, detail=_printable(str(error)))]
    except BadFileError as error:
        raise BadFileError(error.cause, line) from None


def _read(
    given: dict[str, Any], rules: ParseRules, system_prompt: str | None
) -> tuple[Fields, list[Row], bool]:
    """The fields as they were read, their rows, and whether those wait for the teacher."""
    if rules.generate == "answers":
        fields = named_fields(given, rules.columns)
        if row := read_unanswered(fields, system_prompt, rules.slices):
            return fields, [row], True
    fields = named_fields(given, rules.columns)
    return fields, read_row(fields, rules.kind, system_prompt), False


def _held(row: Row, schema: SchemaRows, waits: bool) -> Row:
    """The earlier replies of a chat that waits will be trained on too."""
    if not waits:
        return schema.held(row)
    return replace(schema.held(replace(row, kind="conversation")), kind=row.kind)


class Description(NamedTuple):
    format: str
    used: tuple[str, ...]
    left_out: tuple[str, ...]


def describe(record: Any, rules: ParseRules) -> Description | None:
    """How a record is read, without `data.transform`. None where it gives no row."""
    try:
        given = as_object(record)
        fields = _read(given, rules, rules.system_prompt)[0]
    except BadRowError:
        return None
    left_out = _left_out(fields, rules)
    filled = (_shown(name) for name, value in given.items() if not is_blank(value))
    used = tuple(name for name in filled if name not in left_out)
    return Description(format_name(fields), used, left_out)


def _left_out(fields: Fields, rules: ParseRules) -> tuple[str, ...]:
    if not (unread := fields.left_out()):
        return ()
    used = {column_name(name) for name in (rules.id_column, *rules.slices) if name}
    return tuple(dict.fromkeys(_shown(name) for name in unread if column_name(name) not in used))


def _lacking(fields: Fields, before_transform: list[str], rules: ParseRules) -> list[str]:
    unmapped = (name for ours, name in rules.columns.items() if ours not in fields.mapped)
    had = set(map(column_name, before_transform))
    return [lack_of(name) for name in unmapped if column_name(name) not in had]


def lack_of(column: str) -> str:
    """The line in a kept row's `detail` where it has no such column, which the recipe names."""
    return f"no column {_shown(column)}"


@lru_cache(maxsize=4096)
def _shown(name: object) -> str:
    return _printable(str(name)[:80]) or "a column with no name"


def as_object(record: Any) -> dict[str, Any]:
    if isinstance(record, BadRowError):
        raise record
    if isinstance(record, str):
        record = parse_json(record)
    if isinstance(record, list) and record and all(isinstance(each, dict) for each in record):
        return {"messages": record}
    if isinstance(record, list):
        return {str(position): value for position, value in enumerate(record)}
    if not isinstance(record, dict):
        raise BadRowError("it is not an object with columns")
    return record


def _name_of(given: dict[str, Any], id_column: str | None) -> str | None:
    if id_column is None:
        return None
    wanted = column_name(id_column)
    for name, value in given.items():
        if column_name(name) == wanted:
            whole = isinstance(value, float) and value.is_integer()  # as pandas exports 17
            return as_text(int(value) if whole else value).strip() or None
    raise BadRowError(f"it has no column {id_column} (data.id_column), only {_listed(given)}")


def _values_of(given: dict[str, Any], columns: tuple[str, ...]) -> dict[str, str]:
    if not columns:
        return {}
    fields = {column_name(name): value for name, value in given.items()}
    present = (name for name in columns if column_name(name) in fields)
    return {name: as_text(fields[column_name(name)]).strip() for name in present}


def _before_transform(given: dict[str, Any], rules: ParseRules) -> tuple[int, int]:
    """Hashes of its prompt and reply. A record that only the transform reads is its own prompt."""
    with suppress(BadRowError):
        for row in _read(given, rules, None)[1]:
            return fingerprint(prompt_text(row)), fingerprint(answer_text(row))
    return fingerprint(repr(sorted(given.items(), key=lambda pair: str(pair[0])))), 0


def _transformed(given: dict[str, Any], transform: Transform, rules: ParseRules) -> Any:
    may_lack_answer = rules.generate == "answers"
    try:
        if may_lack_answer:
            changed = with_blank_answer(transform, given, rules.columns)
        else:
            changed = transform(given)
    except Exception as error:  # It is the user's code.
        advice = f". {UNANSWERED_TOO}" if may_lack_answer else ""
        raise BadFileError(
            f"data.transform raised {type(error).__name__}: {error}{advice}"
        ) from None
    if changed is not None and not isinstance(changed, dict):
        raise BadFileError(f"data.transform must return a dict or None, not {type(changed)}.")
    return changed


def with_row(start: Parsed, row: Row, left_out: str | None) -> Parsed:
    try:
        content = dump_row(row)
        row_id = content_id(content)
    except UnicodeError:
        raise BadRowError(
            "its text is damaged, or its encoding cannot be told. Save it as UTF-8"
        ) from None
    except TypeError as error:
        raise BadRowError(f"it holds a value that is not JSON ({error})") from None
    if len(content) > MAX_ROW_BYTES // 4 and len(content.encode()) > MAX_ROW_BYTES + 1024:
        raise too_large()
    prompt, answer = fingerprint(prompt_text(row)), fingerprint(answer_text(row))
    return start._replace(id=row_id, row=content, prompt=prompt, answer=answer, detail=left_out)


def _wrong_kind(given: dict[str, Any], found: Kind | None, rules: ParseRules) -> str:
    present = set(map(column_name, given))
    for ours, name in rules.columns.items():
        if column_name(name) not in present:
            return f"it has no column {name} (data.columns.{ours}), only {_listed(given)}"
    if found:
        return f"it is {found} data, not {rules.kind} data (its columns: {_listed(given)})"
    return f"no row format has its columns: {_listed(given)}"


def _listed(given: dict[str, Any]) -> str:
    return _printable(", ".join(str(name)[:30] for name in list(given)[:12])) or "none"


def _printable(text: str) -> str:
    return "".join(each if each.isprintable() else "?" for each in text)
