"""What the data stages show on their assets' pages."""

from collections.abc import Sequence
from itertools import islice

import numpy as np

from xtrain_dagster.base import markdown
from xtrain_dagster.stages.data.arrow_files import Positions
from xtrain_dagster.stages.data.metrics import WrittenCounts
from xtrain_dagster.stages.data.quarantine.record import QUARANTINED
from xtrain_dagster.stages.data.row_table import RowTable
from xtrain_dagster.stages.data.verdicts import AGED_OUT, REJECTED, UNLISTED, UNPAIRED
from xtrain_dagster.stages.data.wording import whole_text
from xtrain_dagster.stages.data.written import UNWRITTEN

# In the order in which they are applied.
REASONS = (
    QUARANTINED,
    "invalid",
    "empty",
    "filtered",
    "excluded",
    UNWRITTEN,
    REJECTED,
    UNPAIRED,
    AGED_OUT,
    UNLISTED,
    "superseded",
    "exact_duplicate",
    "near_duplicate",
    "semantic_duplicate",
    "reserved",
    "contaminated",
)
SAMPLES = 3
BAR = 30


def dataset_page(
    table: RowTable,
    train: Positions,
    validation: int,
    test: int,
    conflicts: list[list[int]],
    written: WrittenCounts | None,
    suspects: Sequence[str] = (),
) -> str:
    counts, total = table.counts(), len(table.ids)
    left = total
    funnel = [("read", "", f"{total:,}", _bar(1))]
    for reason in (each for each in REASONS if each in counts):
        left -= counts[reason]
        funnel.append((reason, f"{counts[reason]:,}", f"{left:,}", _bar(left / total)))
    lengths = np.array([len(whole_text(row)) for _, row in table.each_row(train[:2000])])
    sections = [
        markdown.table(("Step", "Dropped", "Left", ""), funnel),
        f"{len(train):,} rows for training, {validation:,} for validation "
        f"and {test:,} for the gate.",
        f"### Length of {len(lengths):,} training rows",
        histogram(lengths, "Characters"),
    ]
    if written:
        sides = (written.train_rows, written.eval_rows, written.test_rows)
        row = (written.teacher, *(f"{count:,}" for count in sides))
        header = ("Teacher", "For training", "For validation", "For the gate")
        sections += ["### Model-written rows", markdown.table(header, [row])]

    def quoted(position: int) -> str:
        return f"{table.place(position)}: {whole_text(table.row(position))[:400]}"

    pairs = []
    for reason in (each for each in REASONS if each.endswith("duplicate") and each in counts):
        drops = ((at, drop) for at, drop in table.drops.items() if drop.reason == reason)
        for at, drop in islice(drops, SAMPLES):
            if drop.twin is not None:
                pairs.append((reason, f"{drop.similarity:.3f}", quoted(at), quoted(drop.twin)))
    if pairs:
        header = ("Reason", "Similarity", "Dropped", "In favour of")
        sections += ["### Sample duplicates", markdown.table(header, pairs)]
    if conflicts:
        rows = [(quoted(group[0]), quoted(group[1])) for group in conflicts[:SAMPLES]]
        sections += ["### One prompt, several answers", markdown.table(("Row", "And"), rows)]
    return "\n\n".join([*sections, *suspects]) + "\n"


def histogram(lengths: Positions, unit: str) -> str:
    """In bins that double, as lengths spread over orders of magnitude."""
    bins = np.log2(np.maximum(lengths, 1)).astype(np.int64)
    counts = np.bincount(bins)
    rows = [
        (f"{2**n:,} to {2 ** (n + 1) - 1:,}", f"{counts[n]:,}", _bar(counts[n] / counts.max()))
        for n in range(bins.min(), len(counts))
    ]
    return markdown.table((unit, "Rows", ""), rows)


def _bar(share: float) -> str:
    return "█" * int(np.ceil(share * BAR))
