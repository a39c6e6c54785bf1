"""Whose answers a test has: people's or the teacher's, and never both."""

import numpy as np

from xtrain_dagster.stages.data.arrow_files import Positions
from xtrain_dagster.stages.data.row_table import Drop, RowTable
from xtrain_dagster.stages.data.split import held_out_for_test

FEWEST_OF_PEOPLE = 20
"""Prompts with a person's answer, below which a test that could have the teacher's takes those."""
RESERVED = "reserved"


def draw_test(
    table: RowTable, rows: Positions, share: float, *, by_label: bool
) -> tuple[Positions, list[str]]:
    """The test's rows, and notices. The other author's rows in the test's share are dropped.

    Whoever answers a prompt later, no release has then been trained on an item of the test.
    """
    people, written = (
        held_out_for_test(table, side, share, by_label=by_label) for side in _sides(table, rows)
    )
    if not table.is_written[rows].any():
        return people, []
    by_people = _are_enough(table, people, written)
    test = people if by_people else written
    in_share = held_out_for_test(table, rows, share, by_label=False)
    others = in_share[table.is_written[in_share] == by_people]
    whose = "people's" if by_people else "the teacher's"
    drop = Drop(RESERVED, f"it falls in data.test_split, whose test has only {whose} answers")
    for position in others.tolist():
        table.drop(position, drop)
    if not by_people:
        return test, [_agreement_notice(len(others), share)]
    if not len(others):
        return test, []
    return test, [
        f"The test has people's answers alone. {len(others):,} written rows that fall in "
        "data.test_split are reserved, and not trained on: each joins the test once a person "
        "answers it."
    ]


def of_one_author(table: RowTable, rows: Positions) -> Positions:
    people, written = _sides(table, rows)
    return people if _are_enough(table, people, written) else written


def _sides(table: RowTable, rows: Positions) -> tuple[Positions, Positions]:
    is_written = table.is_written[rows]
    return rows[~is_written], rows[is_written]


def _are_enough(table: RowTable, people: Positions, written: Positions) -> bool:
    prompts = np.unique(table.numbers("prompt")[people])
    return len(prompts) >= min(FEWEST_OF_PEOPLE, max(len(written), 1))


def _agreement_notice(people: int, share: float) -> str:
    reserved = f" The {people:,} that it has are reserved, and not trained on." if people else ""
    return (
        "The test has the teacher's answers, so its score is agreement with the teacher. To test "
        f"on people's, data.test_split needs {FEWEST_OF_PEOPLE} rows that they answered.{reserved} "
        f"Answer about {round(FEWEST_OF_PEOPLE / share):,} rows in all, or give the suite a path."
    )
