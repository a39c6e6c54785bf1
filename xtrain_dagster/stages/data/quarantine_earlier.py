"""The versions that a release had of the rows that a bad export has overwritten."""

from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from xtrain_dagster.stages.data.arrow_files import Positions, numbers
from xtrain_dagster.stages.data.dedupe.exact import drop_superseded
from xtrain_dagster.stages.data.row_table import RowTable, origins_of


def counted_rows(source_rows: Path, field: str) -> pa.Table:
    """Those of one source that nothing had replaced."""
    rows = RowTable(source_rows)
    its = rows.read_from(source=field)
    drop_superseded(rows, its)
    return rows.table.take(rows.living(its))


def overwritten(
    keys: Positions, origins: Positions, going: pa.Table, staying: pa.Table
) -> Positions:
    """For each earlier row that would be left with no version: the line that replaces it, or -1."""
    return np.where(_lines(keys, origins, staying) < 0, _lines(keys, origins, going), -1)


def earlier_versions(earlier: pa.Table, going: pa.Table, staying: pa.Table) -> pa.Table:
    """Each at the line of the record that has taken its place."""
    lines = overwritten(numbers(earlier, "key"), origins_of(earlier), going, staying)
    return earlier.set_column(0, "line", pa.array(lines)).filter(lines >= 0)


def _lines(keys: Positions, origins: Positions, table: pa.Table) -> NDArray[np.int64]:
    """Of the record with the same `data.id_column`, or else the same prompt."""
    lines = table["line"].to_pylist()
    by_key, by_origin = (
        {name: line for name, line in zip(names.tolist(), lines, strict=True) if name >= 0}
        for names in (numbers(table, "key"), origins_of(table))
    )
    pairs = zip(keys.tolist(), origins.tolist(), strict=True)
    return np.array([by_key.get(key, by_origin.get(origin, -1)) for key, origin in pairs], np.int64)
