"""What has become of written rows since the live release."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from xtrain_dagster.base.numbers import first_few
from xtrain_dagster.releases.findings import Finding, finding
from xtrain_dagster.stages.data_check.losses import FEWEST_ROWS, MOST_GONE
from xtrain_dagster.stages.data_check.rows import Before, Mask, Today

FEWEST_DOCUMENTS, MOST_DOCUMENTS_GONE = 3, 0.5


def follow_documents(today: Today, before: Before) -> Mask:
    """The live release's questions, which go when their document changes or is deleted.

    Where most documents are gone at once, it is more likely that their folder is.
    """
    documents = before.texts("document")
    had = set(filter(None, documents))
    deleted = had - {part.name for part in today.table.parts}
    if len(deleted) >= FEWEST_DOCUMENTS and len(deleted) > MOST_DOCUMENTS_GONE * len(had):
        had -= deleted
    return np.array([name in had for name in documents], bool)


def lost_answers(today: Today, before: Before) -> Iterator[Finding]:
    """An export that has lost its answers would pass unseen, since the teacher fills them in."""
    table, theirs = today.table, before.numbers("origin")[before.is_filed & ~before.is_written]
    still = table.origins[today.is_own_kept & ~table.is_written]
    is_lost = np.isin(table.origins, np.setdiff1d(theirs, still))
    rows = today.distinct(today.is_own_kept & table.is_written & is_lost)
    if len(rows) >= FEWEST_ROWS and len(rows) > MOST_GONE * len(theirs):
        text = (
            f"{len(rows):,} of the {len(theirs):,} rows that people had answered for {before.name} "
            f"have only the teacher's answer now, most of them in {today.files_of(rows)[0]}."
        )
        yield finding(
            ["unanswered", sorted(table.origins[rows].tolist())], text, today.quoted(rows)
        )


def changes(today: Today, before: Before) -> Iterator[str]:
    table, kept = today.table, today.distinct(today.is_own_kept)
    had = set(filter(None, before.texts("teacher")))
    teachers = Counter(filter(None, (table.teachers[at] for at in kept.tolist())))
    for name, count in teachers.items():
        if had and name not in had:
            was = first_few(sorted(had))
            yield f"{count:,} rows are now written by {name}. {before.name} learnt from {was}."
    people = table.origins[kept[~table.is_written[kept]]]
    if count := int(np.isin(before.numbers("origin")[before.is_written], people).sum()):
        yield f"People have answered {count:,} prompts that {before.name} had from a teacher."
