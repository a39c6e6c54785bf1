"""This run's tests: the recipe's, and rows that the live release was trained on too."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import pyarrow.compute as pc
import pyarrow.parquet as pq

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.recipe.evaluation import VALIDATION_LOSS
from xtrain_dagster.recipe.schema import Recipe
from xtrain_dagster.releases.release import TRAINED_ROWS
from xtrain_dagster.releases.released import served_answering
from xtrain_dagster.stages.data.eval_sets.accepted import Accepted, accepted_on
from xtrain_dagster.stages.data.eval_sets.items import (
    HELD_OUT,
    REWORDED,
    TASKS,
    Item,
    Tasks,
    read_items,
    turn_items,
    validation_items,
)
from xtrain_dagster.stages.data.eval_sets.test_set import Marking, TestSet, digest_of, has_labels
from xtrain_dagster.stages.data.shards import read_groups, rows_in
from xtrain_dagster.stages.evaluate.askable import HeldOutSieve
from xtrain_dagster.stages.evaluate.held import is_held
from xtrain_dagster.stages.evaluate.pins import ScorePins, SuitePin
from xtrain_dagster.stages.evaluate.rules import Rules
from xtrain_dagster.stages.evaluate.stages import ScoreInputs, read_answering
from xtrain_dagster.stages.evaluate.suites import own_task, scorable

TRAINED = "rows that both were trained on"
ROWS_A_LABEL, MOST_ROWS, MOST_READ = 10, 1000, 200_000


def todays_tests(
    recipe: Recipe, pins: ScorePins, inputs: ScoreInputs, sieve: HeldOutSieve | None = None
) -> Iterator[TestSet]:
    """An item without a system prompt has the one that the release will be served with."""
    sieve = sieve or HeldOutSieve(pins.base, pins.baseline, recipe.model)
    served = read_answering(inputs.answering).system_prompt
    for test in _as_written(recipe, pins, inputs, sieve):
        yield test.with_system_prompt(recipe.data.system_prompt or None, served)


def _as_written(
    recipe: Recipe, pins: ScorePins, inputs: ScoreInputs, sieve: HeldOutSieve
) -> Iterator[TestSet]:
    listed, shards = inputs.eval_items.path, inputs.dataset_shards.path
    from_files, from_data = read_items(listed), read_items(shards)
    reworded = {item.id: item for item in from_data.get(REWORDED, ())}
    for suite in pins.items.suites:
        if suite.path:
            items = from_files[suite.name]
            if suite.transform:
                items = [reworded.get(item.id, item) for item in items]
        else:
            place = f"data.test_split: suite {suite.name}"
            items = scorable(suite, sieve.fitting(suite.name, from_data.get(HELD_OUT, [])), place)
        yield _suite(suite, items, recipe)
    for task in Tasks.read(listed / TASKS).tasks:
        if task.source == "harness":
            cap = recipe.eval.max_new_tokens if task.unit == "points" else None
            marking = Marking(max_new_tokens=cap, harness=recipe.eval.harness)
            items = from_files[task.name]
            yield TestSet(task=task, items=tuple(items), marking=marking, digest=digest_of(items))
    # Where it is only reported, the trainer's own rows do.
    if pins.supervised and (items := from_data.get(VALIDATION_LOSS) or validation_items(shards)):
        items = sieve.fitting(VALIDATION_LOSS, items)
        task = own_task(VALIDATION_LOSS, "validation", "loss", items)
        yield TestSet(task=task, items=tuple(items), marking=Marking())


def accepted_today(recipe: Recipe, pins: ScorePins, inputs: ScoreInputs, live: Path) -> Accepted:
    """Today's tests alone, under the system prompt of the live release in that folder."""
    rules = Rules((), recipe.eval.regression)
    counted = [test for test in todays_tests(recipe, pins, inputs) if rules.counts(test.task)]
    if not counted:
        raise UsageError("--accept-test: the recipe has no test that could refuse a model.")
    own = served_answering(live).system_prompt
    tests = accepted_on(counted, read_answering(inputs.answering).system_prompt).asked_with(own)
    return Accepted(system_prompt=own, tests=tuple(tests), answering=inputs.answering.identity)


def trained_by_both(
    shards: Path,
    release: Path,
    today: Sequence[TestSet],
    sieve: HeldOutSieve,
    held_to: Sequence[str] = (),
) -> TestSet | None:
    """A few rows of each label, unchanged since the release.

    A small test has too few items of one label to show that new rows have overwritten it.
    """
    test = _labelled(today, held_to)
    if test is None:
        return None
    labels, taken = {item.label for item in test.items}, Counter[str]()
    most = max(ROWS_A_LABEL // 2, min(ROWS_A_LABEL, MOST_ROWS // len(labels)))
    before = pq.read_table(release / TRAINED_ROWS, columns=["id"])["id"].combine_chunks()
    groups = (group.filter(pc.is_in(group["id"], before)) for group in read_groups(shards, "train"))
    rows = (row for group in groups for row in rows_in(group))
    items: list[Item] = []
    for row in islice(rows, MOST_READ):
        for item in turn_items(TRAINED, row):
            if item.label in labels and taken[item.label] < most and not sieve.misfits([item]):
                taken[item.label] += 1
                items.append(item)
        if len(items) == most * len(labels):
            break
    if not items:
        return None
    return test.with_items(items).with_task(name=TRAINED, of=test.task.name, basis="trained")


def _labelled(today: Sequence[TestSet], held_to: Sequence[str]) -> TestSet | None:
    """No judge is paid to mark training rows: an answer that is held to labels is matched."""
    for test in sorted(today, key=lambda each: each.is_judged):
        if test.task.labelled and not test.is_judged:
            return test
        if test.task.labelled and is_held(test, held_to):
            marking = Marking(max_new_tokens=test.marking.max_new_tokens)
            matched = test.model_copy(update={"marking": marking}).with_task(metric="exact_match")
            return matched.with_items(item for item in test.items if item.label)
    return None


def _suite(suite: SuitePin, items: list[Item], recipe: Recipe) -> TestSet:
    task = own_task(suite.name, "suite", suite.metric, items, suite.metric_sha256)
    cap = recipe.eval.max_new_tokens if task.unit == "points" else None
    test = TestSet(
        task=task,
        items=tuple(item.model_copy(update={"task": suite.name}) for item in items),
        marking=Marking(max_new_tokens=cap, metric_sha256=suite.metric_sha256, rubric=suite.rubric),
        metric_code=suite.metric_code,
    )
    labelled = has_labels(suite.metric, items, declared=bool(recipe.data.labels))
    return test.with_task(labelled=labelled)
