"""Choices by a hash of the seed and the row, which therefore hold as the data grows."""

from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from xtrain_dagster.stages.data.arrow_files import Positions
from xtrain_dagster.stages.data.row_table import Drop, RowTable
from xtrain_dagster.stages.data.wording import fingerprint

SURPLUS = "more than data"
"""How the detail begins for a row that a weight, or feedback's `max_samples`, has no room for."""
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
    chosen = is_within(_draws(table, positions, TEST), share)
    if by_label:
        chosen |= _are_next_in_line(table, positions)
    return positions[chosen]


def _are_next_in_line(table: RowTable, positions: Positions) -> NDArray[np.bool_]:
    """By the files' own labels, or a correction would move prompts into the test and out of it."""
    is_feedback, prompts = table.is_feedback[positions], table.numbers("prompt")
    rows = positions[~is_feedback]
    if is_feedback.any():
        main = table.read_from(source="data")
        rows = np.concatenate([rows, np.intersect1d(overruled(table), main)])
    picked = rows[next_in_line(table.numbers("answer")[rows], _draws(table, rows, TEST))]
    return np.isin(positions, picked) | is_feedback & np.isin(prompts[positions], prompts[picked])


def overruled(table: RowTable) -> Positions:
    """The files' rows whose place feedback has taken."""
    is_feedback = table.is_feedback
    twins = ((at, drop.twin) for at, drop in table.drops.items() if drop.reason == "superseded")
    rows = [at for at, twin in twins if twin is not None and is_feedback[twin] > is_feedback[at]]
    return np.array(rows, np.int64)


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
    """By `data.id_column` where a row has one, and otherwise by its prompt.

    Feedback has the lowest draw of the files' rows with its prompt, and so falls on their side.
    """
    keys = table.numbers("key")
    names = np.where((keys >= 0) & ~table.is_feedback, keys, table.origins)
    draws = hashed(names[positions], purpose)
    if len(feedback := np.flatnonzero(table.is_feedback[positions])):
        prompts = table.numbers("prompt")
        asked, rows = prompts[positions[feedback]], table.read_from(source="data")
        rows = rows[np.isin(prompts[rows], asked) & ~table.is_feedback[rows]]
        rows = rows[[at for at, row in enumerate(rows.tolist()) if not _is_copy(table, row)]]
        pairs = zip(hashed(names[rows], purpose).tolist(), prompts[rows].tolist(), strict=True)
        lowest = {prompt: draw for draw, prompt in sorted(pairs, reverse=True)}
        draws[feedback] = [
            lowest.get(p, own) for p, own in zip(asked, draws[feedback], strict=True)
        ]
    return draws


def _is_copy(table: RowTable, position: int) -> bool:
    """Of another row of the files, by which its side is then drawn."""
    drop = table.drops.get(position)
    if drop is None or drop.twin is None:
        return False
    return drop.reason.endswith("duplicate") and not table.is_feedback[drop.twin]


def hashed(names: Positions, purpose: str) -> Positions:
    return np.array([fingerprint(f"{purpose} {name}") for name in names.tolist()], np.int64)


def shuffled(table: RowTable, positions: Positions, seed: int, purpose: str = "order") -> Positions:
    draws = [fingerprint(f"{purpose} {seed} {table.ids[at]}") for at in positions.tolist()]
    return positions[np.argsort(np.array(draws, np.int64), kind="stable")]


def sample_feedback(table: RowTable, caps: Mapping[str, int]) -> None:
    """`max_samples`, by each source's field. It keeps the prompts with the lowest hashes."""
    for field, cap in caps.items():
        rows = np.setdiff1d(table.living(table.read_from(source=field)), _replacements(table))
        draws = hashed(table.origins[rows], "sample")
        _drop_surplus(table, rows[np.isin(draws, np.unique(draws)[cap:])], f"{field}.max_samples")


def apply_weights(
    table: RowTable, train: Positions, weights: Sequence[float | Literal["all"]], seed: int
) -> list[str]:
    """Cut each mixed source down to its weight. None is repeated to make up for too few rows.

    Feedback is weighed against the main source, and then counts among the recipe's own rows.
    """
    own, notices = np.intersect1d(train, table.read_from(role="own")), []
    replacements = _replacements(table)
    main = np.intersect1d(train, np.union1d(table.read_from(source="data"), replacements))
    others = {part.source for part in table.parts if not part.is_feedback}
    fields = {f"data.mix[{number}]": weight for number, weight in enumerate(weights)}
    for field in sorted(fields, key=lambda field: field in others):
        if (weight := fields[field]) == "all":
            continue
        wanted = round(weight * len(table.living(own if field in others else main)))
        rows = table.living(np.intersect1d(train, table.read_from(source=field)))
        rows = np.setdiff1d(rows, replacements)
        _drop_surplus(table, shuffled(table, rows, seed, "mix")[wanted:], f"{field}.weight")
        if len(rows) < wanted and field in others:
            notices.append(
                f"{field}.weight asks for {wanted:,} rows and the source has {len(rows):,}, "
                "so each is used once."
            )
    return notices


def _replacements(table: RowTable) -> Positions:
    """Feedback in the place of a row of the files. A cap must not leave that place empty."""
    if not table.is_feedback.any():
        return np.zeros(0, np.int64)
    prompts = table.numbers("prompt")
    return np.flatnonzero(table.is_feedback & np.isin(prompts, prompts[overruled(table)]))


def _drop_surplus(table: RowTable, rows: Positions, limit: str) -> None:
    surplus = Drop("filtered", f"{SURPLUS}{limit.removeprefix('data')} takes")
    for position in rows.tolist():
        table.drop(position, surplus)
