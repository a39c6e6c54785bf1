"""Which of a file's records the live release did not have."""

from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.recipe.fields import is_under
from xtrain_dagster.releases.receipt import read_receipt
from xtrain_dagster.releases.release import TRAINED_ROWS, Reference
from xtrain_dagster.stages.data.arrow_files import numbers
from xtrain_dagster.stages.data.dedupe.exact import drop_superseded
from xtrain_dagster.stages.data.eval_sets.accepted import MissingEvidenceError, read_accepted
from xtrain_dagster.stages.data.metrics import SourceMetrics
from xtrain_dagster.stages.data.quarantine.marks import Marks, marks_of
from xtrain_dagster.stages.data.quarantine.record import QUARANTINED, file_name
from xtrain_dagster.stages.data.quarantine_rows import Mask
from xtrain_dagster.stages.data.refusals import has_reason
from xtrain_dagster.stages.data.row_table import RowTable
from xtrain_dagster.stages.data.source_parser import PARSING_FIELDS, ReadFile
from xtrain_dagster.stages.data.sources.pinned import SourcePins, pin_name
from xtrain_dagster.stages.data.stages import SOURCE_ROWS

SHAPING = ("the kind of data", "the answers' schema", "what is redacted", "what the teacher writes")


class KnownRows:
    def __init__(self, live: Reference, pins: SourcePins, invocation: Invocation) -> None:
        self.live, self.store = live, invocation.store
        self.settings, self.pinned = SOURCE_ROWS.settings(invocation.recipe), pins.content()
        self.record = read_receipt(live.folder).stages[SOURCE_ROWS.name]
        self.trained = pq.read_table(live.folder / TRAINED_ROWS)
        self.files = set(pc.unique(self.trained["file"]).to_pylist())
        """Those that it was trained on."""
        self.entry = self.store.get(SOURCE_ROWS.name, live.release.entries[SOURCE_ROWS.name])
        self.rows = RowTable(self.entry.path) if self.entry else None
        self.read = _marks(self.rows) if self.rows else None

    def reads_alike(self, field: str) -> bool:
        """Whether its stored rows of this source are what the same records would give today."""
        if self.entry is None:
            return False
        then, fields = self.entry.manifest.ingredients, [f"data.{n}" for n in PARSING_FIELDS]
        settings = {name for name in (*self.settings, *then.settings) if is_under(name, fields)}
        pinned = (*SHAPING, f"{field}.transform", f"the settings of {pin_name(field)}")
        return all(then.settings.get(name) == self.settings.get(name) for name in settings) and all(
            then.pinned.get(name) == self.pinned.get(name) for name in pinned
        )

    def lacks(self, file: ReadFile) -> Mask:
        if self._read_all_of(file):  # An edit of the recipe may have given its rows other ids.
            return np.zeros(file.table.num_rows, bool)
        lacks = self._lacks(file)
        if file.source.is_feedback or self.reads_alike(file.source.field):
            return lacks
        return lacks & ~self._has_its_words(file.table)

    def _has_its_words(self, table: pa.Table) -> Mask:
        """By the prompt and the answer alone, which outlast most edits of the recipe."""
        had = self.rows.table.filter(self.rows.alive) if self.rows else self.trained
        if "answer" not in had.column_names:
            return np.zeros(table.num_rows, bool)
        known = {*_words(had, raw=False), *(_words(had, raw=True) if self.rows else ())}
        known.discard((-1, -1))
        pairs = zip(_words(table, raw=False), _words(table, raw=True), strict=True)
        return np.array([not known.isdisjoint(pair) for pair in pairs], bool)

    def _lacks(self, file: ReadFile) -> Mask:
        if self.read is None:
            return ~self._among_its_own(file.table)
        by_file, counted = self.read
        marks = marks_of(file.table, is_feedback=file.source.is_feedback)
        had = by_file.get(file_name(file.source.field, file.item.name), counted[:0])
        return ~np.isin(marks, np.concatenate([had, counted]))

    def _read_all_of(self, file: ReadFile) -> bool:
        field, pinned = file.source.field, self.record.ingredients.pinned
        digests: Any = pinned.get(pin_name(field), {})
        in_part = {each.digest for each in SourceMetrics.of(self.record).quarantined}
        return digests.get(file.item.name) == file.item.digest and file.item.digest not in in_part

    def _among_its_own(self, table: pa.Table) -> Mask:
        """Erasure has taken its `source_rows`, so this goes by what the release itself lists."""
        columns = {*self.trained.column_names}
        ids = {i for name in {"id", "made_from"} & columns for i in self.trained[name].to_pylist()}
        with suppress(MissingEvidenceError):
            tests = read_accepted(self.live, self.store).tests
            ids |= {item.row_id for test in tests for item in test.items}
        is_known = pc.is_in(table["id"], pa.array(ids, pa.string()), skip_nulls=True)
        if "key" in columns:  # A record that was blanked before must not come back.
            is_trained = pc.is_in(table["key"], self.trained["key"].combine_chunks())
            is_blanked = pc.and_(table["id"].is_null(), table["key"].is_valid())
            is_known = pc.or_(is_known, pc.and_not(is_blanked, is_trained))
        return np.asarray(is_known, bool)


def _words(table: pa.Table, *, raw: bool) -> list[tuple[int, int]]:
    """`raw`: as they were before `data.transform`."""
    names = ("raw_prompt", "raw_answer") if raw else ("prompt", "answer")
    return [*zip(*(numbers(table, name).tolist() for name in names), strict=True)]


def _marks(rows: RowTable) -> tuple[dict[str, Marks], Marks]:
    """All that each file had; and the rows that counted, since a stale export has the others."""
    for source in {part.source for part in rows.parts}:
        drop_superseded(rows, rows.read_from(source=source))
    by_file, counted, start = {}, [], 0
    for part in rows.parts:
        table = rows.table.slice(start, part.rows)
        marks = marks_of(table, is_feedback=part.is_feedback)
        by_file[part.name] = marks[~has_reason(table, QUARANTINED)]
        counted.append(marks[rows.alive[start : start + part.rows]])
        start += part.rows
    return by_file, np.concatenate(counted)
