"""Older versions of a row, and exact copies."""

from xtrain_dagster.stages.data.arrow_files import Positions
from xtrain_dagster.stages.data.row_table import Drop, RowTable


def drop_superseded(ledger: RowTable, positions: Positions) -> None:
    """Among one source's rows with the same `data.id_column`, only the last one read counts.

    A newest version that was filtered or excluded still replaces the older ones.
    """
    keys = ledger.numbers("key")
    named = positions[keys[positions] >= 0].tolist()
    newest = dict(zip(keys[named].tolist(), named, strict=True))
    for position, key in zip(named, keys[named].tolist(), strict=True):
        last = newest[key]
        # As feedback, a preference pair is two rows from one line.
        is_pair = (
            last > 0 and keys[last - 1] == key and ledger.place(last - 1) == ledger.place(last)
        )
        current = ledger.ids[last - is_pair : last + 1]
        if ledger.alive[position] and ledger.ids[position] not in current:
            ledger.drop(position, Drop("superseded", f"by {ledger.place(last)}", last))


def drop_exact(ledger: RowTable, positions: Positions) -> None:
    first: dict[str, int] = {}
    copy: dict[int, Drop] = {}
    for position in positions.tolist():
        twin = first.setdefault(ledger.ids[position], position)
        if twin != position:
            ledger.drop(position, copy.setdefault(twin, Drop("exact_duplicate", None, twin, 1.0)))
