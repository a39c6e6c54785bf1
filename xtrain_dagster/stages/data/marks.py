"""Which of the rows a teacher wrote, and from what."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xtrain_dagster.stages.data.arrow_files import Gather, Positions
from xtrain_dagster.stages.data.row_table import RowTable
from xtrain_dagster.stages.data.shards import MARKED_SCHEMA


def teachers_at(table: RowTable, positions: Positions) -> Counter[str]:
    """How many of these rows each teacher wrote."""
    return Counter(table.table["teacher"].take(positions).drop_null().to_pylist())


def marked_rows(table: RowTable, positions: Positions) -> Iterator[pa.Table]:
    """In batches, as a shard holds them."""
    gather = Gather(table.table.select(["id", "row", "teacher", "made_from", "passage", "line"]))
    names = pa.array([part.name for part in table.parts])
    for batch in table.in_batches(positions):
        rows = gather.take(batch)
        has_passage = rows["passage"].is_valid()
        documents = pc.if_else(has_passage, names.take(table.part_of[batch]), None)
        rows = rows.append_column("document", documents)
        rows = rows.append_column("passage_number", pc.if_else(has_passage, rows["line"], None))
        yield rows.select(MARKED_SCHEMA.names).cast(MARKED_SCHEMA)


def document_ids(table: RowTable) -> Iterator[tuple[str, str]]:
    """Each written question's document, once with the row's id and once with its passage's."""
    for at in np.flatnonzero(np.asarray(table.table["passage"].is_valid(), bool)).tolist():
        name = table.parts[table.part_of[at]].name
        for column in ("id", "made_from"):
            if row_id := table.table[column][at].as_py():
                yield name, row_id
