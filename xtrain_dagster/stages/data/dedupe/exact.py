"""Older versions of a row, and exact copies."""

from xtrain_dagster.stages.data.arrow_files import Positions
from xtrain_dagster.stages.data.row_table import Drop, RowTable


def drop_superseded(table: RowTable, positions: Positions) -> None:
    """Among one source's rows with the same `data.id_column`, only the last one read counts.

    A newest version that was filtered or excluded still replaces the older ones.
    """
    keys = table.numbers("key")
    named = positions[keys[positions] >= 0].tolist()
    newest = dict(zip(keys[named].tolist(), named, strict=True))
    for position, key in zip(named, keys[named].tolist(), strict=True):
        first = last = newest[key]
        if last > 0 and keys[last - 1] == key and table.place(last - 1) == table.place(last):
            first -= 1  # As feedback, a preference pair is two rows from one line.
        if table.alive[position] and table.ids[position] not in table.ids[first : last + 1]:
            table.drop(position, Drop("superseded", f"by {table.place(last)}", last))


def drop_exact(table: RowTable, positions: Positions) -> None:
    first: dict[str, int] = {}
    copy: dict[int, Drop] = {}
    for position in positions.tolist():
        twin = first.setdefault(table.ids[position], position)
        if twin != position:
            table.drop(position, copy.setdefault(twin, Drop("exact_duplicate", None, twin, 1.0)))
