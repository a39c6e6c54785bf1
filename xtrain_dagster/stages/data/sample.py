"""`data.max_samples`: the rows with the lowest hashes, among which a new row has its chance."""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa

from xtrain_dagster.stages.data.arrow_files import Positions, numbers
from xtrain_dagster.stages.data.dedupe.minhash import mixed
from xtrain_dagster.stages.data.parts import SCHEMA


def draws(keys: Positions, prompts: Positions) -> Positions:
    """By `data.id_column` where there is one, so that all versions of a record go together."""
    names = np.where(keys >= 0, keys, prompts).astype(np.uint64)
    return (mixed(mixed(names) + np.uint64(1)) >> np.uint64(1)).astype(np.int64)


def draws_of(table: pa.Table) -> Positions:
    raw = numbers(table, "raw_prompt")
    prompts = np.where(raw >= 0, raw, numbers(table, "prompt"))
    # A record that is no row has only its line, and is drawn so that its share stays what it is.
    return draws(numbers(table, "key"), np.where(prompts >= 0, prompts, numbers(table, "line")))


def sampled(tables: Sequence[pa.Table], cap: int) -> list[pa.Table]:
    """`cap` records of them all, in their order. Of equal draws the newest wins."""
    firsts = [np.unique(table["line"].to_numpy(), return_index=True) for table in tables]
    drawn = [draws_of(table)[first] for table, (_, first) in zip(tables, firsts, strict=True)]
    together = np.concatenate(drawn)
    chosen = np.zeros(len(together), bool)
    chosen[np.lexsort((-np.arange(len(together)), together))[:cap]] = True
    masks = np.split(chosen, np.cumsum([len(each) for each in drawn])[:-1])
    return [
        table.filter(np.isin(table["line"].to_numpy(), lines[mask]))
        for table, (lines, _), mask in zip(tables, firsts, masks, strict=True)
    ]


def sample_of(batches: Iterable[pa.RecordBatch], cap: int) -> pa.Table:
    """It holds little more than twice the sample at a time."""
    table = SCHEMA.empty_table()
    for batch in batches:
        table = pa.concat_tables([table, pa.Table.from_batches([batch])])
        if table.num_rows > 2 * cap:
            (table,) = sampled([table], cap)
    return sampled([table], cap)[0]
