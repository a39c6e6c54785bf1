"""Feedback that names a label which has since been renamed or removed. Nobody can mend it."""

from collections import Counter
from typing import Literal

import numpy as np

from xtrain_dagster.base.numbers import first_few
from xtrain_dagster.stages.data.arrow_files import Positions
from xtrain_dagster.stages.data.eval_sets.answers import plain_answer
from xtrain_dagster.stages.data.row_table import Drop, RowTable
from xtrain_dagster.stages.data.verdicts import UNLISTED
from xtrain_dagster.stages.data.wrong_labels.suspects import label_of


def drop_unlisted(
    table: RowTable, entries: Positions, labels: tuple[str, ...] | Literal["auto"]
) -> tuple[Positions, list[str]]:
    """Gives the other entries, and notices.

    A correction can only name a label that exists. So under `auto`, one that the files lack has
    left them.
    """
    if labels == "auto":
        files = np.concatenate([table.read_from(role=role) for role in ("own", "validation")])
        known = {*_labels(table, table.living(files[~table.is_feedback[files]])).values()}
        why, advice = "no file has", " To keep such a label, list the labels in data.labels."
    else:
        known, why, advice = {*map(plain_answer, labels)}, "data.labels does not list", ""
    if not known:
        return entries, []
    names, answers = _labels(table, entries), table.numbers("answer")
    strange = [answer for answer, name in names.items() if name not in known]
    is_out = np.isin(answers[entries], strange)
    # Under kto, a correction's bad example follows it, and must not overrule in its stead.
    is_out[1:] |= is_out[:-1] & (np.diff(entries) == 1) & (np.diff(table.lines[entries]) == 0)
    rows = table.living(entries[is_out]).tolist()
    for at in rows:
        table.drop(at, Drop(UNLISTED, f"{why} its label"))
    if not rows:
        return entries[~is_out], []
    counts = Counter(names[answers[at]] for at in rows if names[answers[at]] not in known)
    shown = first_few([repr(name[:60]) for name, _ in counts.most_common()])
    return entries[~is_out], [
        f"{len(rows):,} rows of feedback were dropped, such as {table.place(rows[0])}, because "
        f"{why} their label: {shown}.{advice}"
    ]


def _labels(table: RowTable, positions: Positions) -> dict[int, str]:
    """By the hash of each answer."""
    answers, first = np.unique(table.numbers("answer")[positions], return_index=True)
    labels = (label_of(row) for _, row in table.each_row(positions[first]))
    return dict(zip(answers.tolist(), labels, strict=True))
