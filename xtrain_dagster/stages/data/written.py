"""The folder of `written_rows`, and putting its rows in the places of those that they came from."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from xtrain_dagster.base.errors import StageError
from xtrain_dagster.stages.data.arrow_files import Gather, map_table
from xtrain_dagster.stages.data.parts import SCHEMA

UNANSWERED = "unanswered"
"""The `reason` of a prompt or a passage that waits for the teacher. It keeps its `row`."""
NO_COLUMN = "no column for an answer"
"""The `found` of a waiting record that has not even a blank one."""
UNWRITTEN = "unwritten"
"""The `reason` where the teacher gave nothing that could be used."""
WRITTEN = "written.arrow"
"""In `parts.SCHEMA`. Each row has `made_from`; the others of that id follow it."""
OF_THE_RECORD = ("line", "key", "raw_prompt", "raw_answer", "slices")
"""The columns that a written row takes from the record that waited for it."""
BATCH_ROWS = 1024


def is_waiting(table: pa.Table) -> NDArray[np.bool_]:
    return np.array(pc.equal(table["reason"], UNANSWERED).fill_null(False), bool)


class WrittenRows:
    def __init__(self, folder: Path) -> None:
        table = map_table(folder / WRITTEN)
        self.rows = Gather(table)
        self.spans: dict[str, range] = {}
        for at, source in enumerate(table["made_from"].to_pylist()):
            self.spans[source] = range(self.spans.get(source, range(at, at)).start, at + 1)

    def put_into(self, table: pa.Table) -> Iterator[pa.RecordBatch]:
        """The file's records, with what was written in the place of each that waited."""
        for batch in map(_without_dropped_text, table.to_batches(BATCH_ROWS)):
            waiting = np.flatnonzero(is_waiting(batch))
            if not len(waiting):
                yield batch
                continue
            spans = [self._span(each) for each in batch["id"].take(waiting).to_pylist()]
            places = np.repeat(waiting, [*map(len, spans)])
            records, rows = batch.take(places), self.rows.take([n for s in spans for n in s])
            columns = [records[n] if n in OF_THE_RECORD else rows[n] for n in SCHEMA.names]
            others = np.setdiff1d(np.arange(batch.num_rows), waiting)
            parts = [pa.table(batch.take(others)), pa.table(columns, schema=SCHEMA)]
            order = np.argsort(np.concatenate([others, places]), kind="stable")
            yield from pa.concat_tables(parts).take(order).to_batches()

    def _span(self, waiting_id: str) -> range:
        if waiting_id not in self.spans:
            raise StageError(
                f"written_rows has nothing for the row {waiting_id}, since the sources read "
                "differently now. Run with --force written_rows."
            )
        return self.spans[waiting_id]


def _without_dropped_text(batch: pa.RecordBatch) -> pa.RecordBatch:
    """A prompt that was not asked is stored no more than any other dropped record."""
    is_dropped = np.asarray(batch["reason"].is_valid(), bool)
    kept = pa.array(np.arange(batch.num_rows), mask=is_dropped)
    at = SCHEMA.get_field_index("row")
    return batch.set_column(at, SCHEMA.field(at), batch["row"].take(kept))
