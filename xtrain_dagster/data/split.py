"""Choices by a hash of the seed and the row, which therefore hold as the data grows."""

import numpy as np

from xtrain_dagster.data.arrow_files import Positions
from xtrain_dagster.data.ledger import Drop, Ledger
from xtrain_dagster.data.wording import fingerprint

SURPLUS = "more than data.mix"
"""How the detail begins for a row that its source's weight has no room for."""


def held_out(ledger: Ledger, positions: Positions, share: float, seed: int) -> Positions:
    """By `data.id_column` where a row has one, and otherwise by its prompt."""
    keys, prompts = ledger.numbers("key")[positions], ledger.numbers("prompt")[positions]
    names = np.where(keys >= 0, keys, prompts).tolist()
    draws = np.array([fingerprint(f"split {seed} {name}") for name in names], np.int64)
    return positions[draws < int(share * 2**63)]


def shuffled(ledger: Ledger, positions: Positions, seed: int, purpose: str = "order") -> Positions:
    draws = [fingerprint(f"{purpose} {seed} {ledger.ids[at]}") for at in positions.tolist()]
    return positions[np.argsort(np.array(draws, np.int64), kind="stable")]


def apply_weights(
    ledger: Ledger, own_rows: int, weights: tuple[float, ...], seed: int
) -> list[str]:
    """Cut each mixed source down to its weight. None is repeated to make up for too few rows."""
    notices = []
    for number, weight in enumerate(weights):
        field, wanted = f"data.mix[{number}]", round(weight * own_rows)
        rows = shuffled(ledger, ledger.living(ledger.read_from(source=field)), seed, "mix")
        surplus = Drop("filtered", f"{SURPLUS}[{number}].weight takes")
        for position in rows[wanted:].tolist():
            ledger.drop(position, surplus)
        if len(rows) < wanted:
            notices.append(
                f"{field}.weight asks for {wanted:,} rows and the source has {len(rows):,}, "
                "so each is used once."
            )
    return notices
