import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from xtrain_dagster.stages.train.batches import Steps, pack, split_by_cost

LENGTHS = st.lists(st.integers(1, 64), min_size=1, max_size=40)


def epochs_of(bench, changes, lengths):
    rows = [{"id": number, "input_ids": [1] * length} for number, length in enumerate(lengths)]
    steps = Steps(pa.Table.from_pylist(rows), bench.invocation(changes).recipe)
    ids = [[row["id"] for row in steps.rows(step)] for step in range(steps.total)]
    return [ids[start : start + steps.per_epoch] for start in range(0, len(ids), steps.per_epoch)]


@pytest.mark.parametrize("packing", [False, True])
def test_each_epoch_sees_every_row_once_in_a_new_order(bench, packing):
    epochs = epochs_of(bench, {"data.packing": packing}, range(10, 60))
    orders = [[row for step in epoch for row in step] for epoch in epochs]
    assert [sorted(order) for order in orders] == [list(range(50))] * 3
    assert len({tuple(order) for order in orders}) == 3


@pytest.mark.parametrize("packing", [False, True])
def test_without_shuffling_rows_keep_their_order(bench, packing):
    epochs = epochs_of(bench, {"data.packing": packing, "train.shuffle": False}, [50, 30, 10] * 9)
    assert [row for step in epochs[1] for row in step] == list(range(27))


def test_with_packing_the_batch_counts_sequences(bench):
    epoch = epochs_of(bench, {"data.packing": True, "train.batch.per_device": 2}, [16] * 20)[0]
    assert [len(step) for step in epoch] == [8, 8, 4]


def test_a_row_goes_where_it_fits_best():
    assert pack([5, 7, 3, 5], 10, keep_order=False) == [[0, 3], [1, 2]]


@given(LENGTHS, st.booleans())
def test_packs_hold_every_row_whole_and_never_overflow(lengths, keep_order):
    packs = pack(lengths, 64, keep_order=keep_order)
    assert sorted(row for each in packs for row in each) == list(range(len(lengths)))
    assert max(sum(lengths[row] for row in each) for each in packs) <= 64


@given(LENGTHS, st.integers(1, 200))
def test_padded_runs_stay_within_the_limit(costs, limit):
    runs = split_by_cost(costs, limit)
    assert [index for run in runs for index in run] == list(range(len(costs)))
    assert all(len(run) == 1 or len(run) * max(costs[i] for i in run) <= limit for run in runs)
