"""The MinHash pass over a table's rows."""

import numpy as np
import pyarrow as pa

from xtrain_dagster.core.stage import Reporter
from xtrain_dagster.stages.data.arrow_files import Positions
from xtrain_dagster.stages.data.cache import RowCache
from xtrain_dagster.stages.data.dedupe.minhash import PERMUTATIONS, near_duplicates, signatures
from xtrain_dagster.stages.data.dedupe.repeats import Repeats
from xtrain_dagster.stages.data.parallel import ordered_map
from xtrain_dagster.stages.data.row_table import Drop, RowTable
from xtrain_dagster.stages.data.wording import whole_text
from xtrain_dagster.store.store import Store

FORMAT = 1
SCHEMA = pa.schema({"id": pa.string(), "signature": pa.list_(pa.uint16(), PERMUTATIONS)})
GATHERED_AT_ONCE = 1 << 16


def drop_near(
    table: RowTable,
    positions: Positions,
    threshold: float,
    store: Store,
    reporter: Reporter,
    *,
    corrects: bool,
) -> None:
    signed = _signatures(table, positions, store, reporter)
    repeats = Repeats(table, positions, corrects=corrects)
    for index, twin, similarity in near_duplicates(
        signed, threshold, lambda index: whole_text(repeats.row(index)), repeats.confirm
    ):
        table.drop(positions[index], Drop("near_duplicate", None, positions[twin], similarity))


def _signatures(
    table: RowTable, positions: Positions, store: Store, reporter: Reporter
) -> np.ndarray:
    cache = RowCache(store, "signatures", FORMAT, SCHEMA)
    ids = [table.ids[position] for position in positions.tolist()]
    new = positions[cache.find(ids) < 0]

    def sign(batch: Positions) -> pa.RecordBatch:
        rows = table.rows(batch)
        signed = signatures([whole_text(row) for row in rows])
        lists = pa.FixedSizeListArray.from_arrays(signed.reshape(-1), PERMUTATIONS)
        return pa.record_batch([[row.id for row in rows], lists], schema=SCHEMA)

    cache.add(ordered_map(sign, table.in_batches(new)), len(new), "signatures", reporter)
    found, gather = cache.find(ids), cache.gather()
    signed = np.empty((len(ids), PERMUTATIONS), np.uint16)
    for start in range(0, len(ids), GATHERED_AT_ONCE):
        span = slice(start, start + GATHERED_AT_ONCE)
        lists = gather.take(found[span])["signature"].combine_chunks()
        signed[span] = lists.flatten().to_numpy().reshape(-1, PERMUTATIONS)
    return signed
