"""What a release was trained on, as far as it bears on a comparison."""

from collections import Counter
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import pyarrow.compute as pc
import pyarrow.parquet as pq

from xtrain_dagster.releases.release import TRAINED_ROWS
from xtrain_dagster.stages.data.eval_sets.items import Item, turn_items
from xtrain_dagster.stages.data.eval_sets.test_set import TestSet
from xtrain_dagster.stages.data.row import load_row
from xtrain_dagster.stages.data.shards import read_groups

NAME = "rows that both were trained on"
ROWS_A_LABEL, MOST_ROWS, MOST_READ = 10, 1000, 200_000


def trained_by_both(shards: Path, release: Path, today: Sequence[TestSet]) -> TestSet | None:
    """A few rows of each label, unchanged since the release.

    A small test has too few items of one label to show that new rows have overwritten it.
    """
    test = next((each for each in today if each.task.labelled), None)
    if test is None:
        return None
    labels, taken = {item.label for item in test.items}, Counter[str]()
    most = max(ROWS_A_LABEL // 2, min(ROWS_A_LABEL, MOST_ROWS // len(labels)))
    before = pq.read_table(release / TRAINED_ROWS, columns=["id"])["id"].combine_chunks()
    groups = (group.filter(pc.is_in(group["id"], before)) for group in read_groups(shards, "train"))
    rows = (row for g in groups for row in map(load_row, g["id"].to_pylist(), g["row"].to_pylist()))
    items: list[Item] = []
    for row in islice(rows, MOST_READ):
        for item in turn_items(NAME, row):
            if item.label in labels and taken[item.label] < most:
                taken[item.label] += 1
                items.append(item)
        if len(items) == most * len(labels):
            break
    if not items:
        return None
    return test.with_items(items).with_task(name=NAME, of=test.task.name, basis="trained")
