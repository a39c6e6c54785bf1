"""Which of a file's records the live release did not have."""

from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from xtrain_dagster.releases.receipt import read_receipt
from xtrain_dagster.releases.release import TRAINED_ROWS, Reference
from xtrain_dagster.stages.data.dedupe.exact import drop_superseded
from xtrain_dagster.stages.data.eval_sets.accepted import MissingEvidenceError, read_accepted
from xtrain_dagster.stages.data.metrics import SourceMetrics
from xtrain_dagster.stages.data.quarantine.marks import Marks, marks_of
from xtrain_dagster.stages.data.quarantine.record import QUARANTINED, file_name
from xtrain_dagster.stages.data.quarantine_rows import Mask, has_reason
from xtrain_dagster.stages.data.row_table import RowTable
from xtrain_dagster.stages.data.source_parser import ReadFile
from xtrain_dagster.stages.data.sources.pinned import pin_name
from xtrain_dagster.stages.data.stages import SOURCE_ROWS
from xtrain_dagster.store.store import Store


class KnownRows:
    def __init__(self, live: Reference, store: Store) -> None:
        self.live, self.store = live, store
        self.record = read_receipt(live.folder).stages[SOURCE_ROWS.name]
        self.trained = pq.read_table(live.folder / TRAINED_ROWS)
        self.files = set(pc.unique(self.trained["file"]).to_pylist())
        """Those that it was trained on."""
        entry = store.get(SOURCE_ROWS.name, live.release.entries[SOURCE_ROWS.name])
        self.read = _marks(RowTable(entry.path)) if entry else None

    def lacks(self, file: ReadFile) -> Mask:
        if self._read_all_of(file):  # An edit of the recipe may have given its rows other ids.
            return np.zeros(file.table.num_rows, bool)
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
