"""Choices by a hash of the seed and the row, which therefore hold as the data grows."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from xtrain_dagster.stages.data.arrow_files import Positions
from xtrain_dagster.stages.data.row_table import Drop, RowTable
from xtrain_dagster.stages.data.wording import fingerprint

SURPLUS = "more than data.mix"
"""How the detail begins for a row that its source's weight has no room for."""
LEAST_A_LABEL, ROWS_TO_SPARE_ONE = 3, 5
TEST = "test"


def held_out(table: RowTable, positions: Positions, share: float, seed: int) -> Positions:
    """The validation rows."""
    return positions[is_within(_draws(table, positions, validation_draw(seed)), share)]


def validation_draw(seed: int) -> str:
    return f"split {seed}"


def is_within(draws: Positions, share: float) -> NDArray[np.bool_]:
    return draws < int(share * 2**63)


def held_out_for_test(
    table: RowTable, positions: Positions, share: float, *, by_label: bool
) -> Positions:
    """No seed enters, since another one would put the test into training.

    With `by_label`, a label that chance leaves with too few gets its next rows in line.
    """
    draws = _draws(table, positions, TEST)
    chosen = is_within(draws, share)
    if by_label:
        chosen |= next_in_line(table.numbers("answer")[positions], draws)
    return positions[chosen]


def next_in_line(answers: Positions, draws: Positions) -> NDArray[np.bool_]:
    """The rows of each label that the test has in any case."""
    chosen, order = np.zeros(len(draws), bool), np.lexsort((draws, answers))
    _, starts, counts = np.unique(answers[order], return_index=True, return_counts=True)
    for start, count in zip(starts.tolist(), counts.tolist(), strict=True):
        chosen[order[start : start + min(LEAST_A_LABEL, count // ROWS_TO_SPARE_ONE)]] = True
    return chosen


def gates_half(table: RowTable, validation: Positions) -> Positions:
    """The validation rows that no checkpoint is picked on. The gate comes first."""
    half = validation[_draws(table, validation, "gate") < 2**62]
    return half if len(half) else validation


def _draws(table: RowTable, positions: Positions, purpose: str) -> Positions:
    """By `data.id_column` where a row has one, and otherwise by its prompt."""
    keys = table.numbers("key")[positions]
    return hashed(np.where(keys >= 0, keys, table.origins[positions]), purpose)


def hashed(names: Positions, purpose: str) -> Positions:
    return np.array([fingerprint(f"{purpose} {name}") for name in names.tolist()], np.int64)


def shuffled(table: RowTable, positions: Positions, seed: int, purpose: str = "order") -> Positions:
    draws = [fingerprint(f"{purpose} {seed} {table.ids[at]}") for at in positions.tolist()]
    return positions[np.argsort(np.array(draws, np.int64), kind="stable")]


def apply_weights(
    table: RowTable, own_rows: int, weights: Sequence[float | Literal["all"]], seed: int
) -> list[str]:
    """Cut each mixed source down to its weight. None is repeated to make up for too few rows."""
    notices = []
    for number, weight in enumerate(weights):
        if weight == "all":
            continue
        field, wanted = f"data.mix[{number}]", round(weight * own_rows)
        rows = shuffled(table, table.living(table.read_from(source=field)), seed, "mix")
        surplus = Drop("filtered", f"{SURPLUS}[{number}].weight takes")
        for position in rows[wanted:].tolist():
            table.drop(position, surplus)
        if len(rows) < wanted:
            notices.append(
                f"{field}.weight asks for {wanted:,} rows and the source has {len(rows):,}, "
                "so each is used once."
            )
    return notices
