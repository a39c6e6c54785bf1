"""A judged suite whose references are labels, some of them absent."""

from types import SimpleNamespace

from tests.stages.evaluate.judging.test_trial import item
from xtrain_dagster.stages.data.eval_sets import test_set
from xtrain_dagster.stages.evaluate.evidence import _trivial
from xtrain_dagster.stages.evaluate.slices import groups_of
from xtrain_dagster.stages.evaluate.suites import own_task

ITEMS = tuple(item(f"q{n}", label) for n, label in enumerate(["yes"] * 3 + ["no"] + [""] * 4))
TASK = own_task("facts", "suite", "judge", ITEMS)


def test_each_label_is_a_slice_and_an_absent_one_is_none():
    assert test_set.has_labels("judge", ITEMS, declared=False)
    assert not test_set.has_labels("judge", ITEMS[2:], declared=False)
    groups = groups_of(TASK.model_copy(update={"labelled": True}), ITEMS)
    assert groups == {("label", "no"): [3], ("label", "yes"): [0, 1, 2]}


def test_the_commonest_answer_is_never_the_absent_one():
    test = test_set.TestSet(task=TASK, items=ITEMS, marking=test_set.Marking())
    assert _trivial(SimpleNamespace(today=[test])).scores.tasks["facts"].score(TASK) == 37.5
