"""Parsed records without their personal data.

A changed row keeps the hashes of what it said before, as one does under `data.transform`. So it is
held out, excluded and compared with a release's rows alike, whatever is redacted.
"""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from xtrain_dagster.personal_data.redactor import Redactor
from xtrain_dagster.stages.data.feedback_rows import parse_entry
from xtrain_dagster.stages.data.parse import (
    Parsed,
    ParseRules,
    lack_of,
    parse_record,
    with_row,
)
from xtrain_dagster.stages.data.readers.record import Passage
from xtrain_dagster.stages.data.redacting.answers import BREAKS, taught_replies
from xtrain_dagster.stages.data.redacting.causes import cause_without_values
from xtrain_dagster.stages.data.redacting.changes import Change
from xtrain_dagster.stages.data.redacting.feedback import with_redacted_verdicts
from xtrain_dagster.stages.data.row import Row
from xtrain_dagster.stages.data.schema_rows import RESPELT
from xtrain_dagster.stages.data.values import BadRowError


class Redacted(NamedTuple):
    rows: list[Parsed]
    changes: list[Change]


class _Record(NamedTuple):
    given: Any
    rows: list[Parsed]


@dataclass(frozen=True)
class RowRedactor:
    redactor: Redactor
    rules: ParseRules
    has_labels: bool
    is_feedback: bool = False

    def parse(self, records: Sequence[tuple[int, Any]]) -> Redacted:
        parse = parse_entry if self.is_feedback else parse_record
        read = [
            self._explained(_Record(each, parse(line, each, self.rules))) for line, each in records
        ]
        done = self.redactor.batch(self._record, read, None)
        rows = [row for each in done for row in each.rows]
        return Redacted(rows, [change for each in done for change in each.changes])

    def _explained(self, record: _Record) -> _Record:
        if (first := record.rows[0]).reason != "invalid":
            return record
        detail = cause_without_values(first, record.given, self.rules, self.redactor)
        return record._replace(rows=[first._replace(detail=detail)])

    def _record(self, redactor: Redactor, record: _Record, _: object) -> Redacted:
        rows, changes = self._rows(redactor, record)
        if self.is_feedback:
            rows = with_redacted_verdicts(rows, record.given, self.rules, redactor)
        return Redacted(rows, changes)

    def _rows(self, redactor: Redactor, record: _Record) -> Redacted:
        first = record.rows[0]
        if first.row is None:
            detail = first.detail and redactor.text(first.detail)
            return Redacted([first._replace(detail=detail)], [])
        done = Redacted([], [])
        try:
            for plain in record.rows:
                counts = Counter[str]()
                done.rows.append(new := self._row(redactor, plain, record.given, counts))
                if plain is not first:  # As feedback, a pair is two rows with one prompt.
                    counts.clear()
                    redactor.turns(plain.as_row().chosen, counts)
                if counts or new.id != plain.id:
                    done.changes.append(Change(plain.line, str(new.id), str(plain.id), counts))
            if _has_equal_replies(done.rows) and not _has_equal_replies(record.rows):
                raise BadRowError("its replies differ only in what data.redact replaces")
        except BadRowError as error:
            detail = redactor.text(str(error))
            return Redacted(
                [Parsed(first.line, key=first.key, reason="invalid", detail=detail)], []
            )
        return done

    def _row(self, redactor: Redactor, plain: Parsed, given: Any, counts: Counter[str]) -> Parsed:
        """Raises BadRowError."""
        start, old, is_passage = plain, plain.as_row(), isinstance(given, Passage)
        if plain.slices:
            start = start._replace(slices=json.dumps(redactor.value(plain.slice_values, counts)))
        if is_passage:  # Its title is counted where it stands in the text.
            detail = plain.detail and redactor.text(plain.detail)
        else:
            detail = plain.detail and self._left_out(redactor, plain.detail)
        if (new := redacted_row(old, redactor, counts)) == old:
            return start._replace(detail=detail)
        # A passage's questions would take its hashes for their own.
        if plain.raw_prompt is None and not is_passage:
            start = start._replace(raw_prompt=plain.prompt, raw_answer=plain.answer)
        return with_row(start, self._held(old, new), detail)

    def _left_out(self, redactor: Redactor, detail: str) -> str:
        """The columns of a file that has no header are named after its first row."""
        own = (RESPELT, *map(lack_of, self.rules.columns.values()))
        return "\n".join(
            each if each in own else redactor.text(each) for each in detail.split("\n")
        )

    def _held(self, old: Row, new: Row) -> Row:
        if taught_replies(old) == taught_replies(new):
            return new
        if self.has_labels:
            label = taught_replies(new)[-1]["content"]
            raise BadRowError(f"{BREAKS} data.labels: its label would become {label[:60]!r}")
        try:
            return self.rules.schema.held(new) if self.rules.schema else new
        except BadRowError as error:
            raise BadRowError(f"{BREAKS} its answer: {error}") from None


def redacted_row(row: Row, redactor: Redactor, counts: Counter[str] | None = None) -> Row:
    return redactor.whole(_redacted_row, row, counts)


def _redacted_row(redactor: Redactor, row: Row, counts: Counter[str] | None) -> Row:
    fields: dict[str, Any] = {
        name: tuple(redactor.turn(each, counts) for each in getattr(row, name))
        for name in ("messages", "tools", "chosen", "rejected")
    }
    return replace(row, **fields, text=row.text and redactor.text(row.text, counts))


def _has_equal_replies(rows: Sequence[Parsed]) -> bool:
    if len(rows) == 1 and '"rejected"' not in str(rows[0].row):
        return False
    replies = [
        each for row in map(Parsed.as_row, rows) for each in (row.chosen, row.rejected) if each
    ]
    return len(replies) == 2 and replies[0] == replies[1]
