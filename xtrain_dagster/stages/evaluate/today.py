"""The recipe's tests as they are in this run."""

from collections.abc import Iterator
from pathlib import Path

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.recipe.evaluation import VALIDATION_LOSS
from xtrain_dagster.recipe.schema import Recipe
from xtrain_dagster.releases.receipt import read_receipt
from xtrain_dagster.stages.data.eval_sets.accepted import Accepted, accepted_on
from xtrain_dagster.stages.data.eval_sets.items import (
    HELD_OUT,
    REWORDED,
    TASKS,
    Item,
    Tasks,
    read_items,
    validation_items,
)
from xtrain_dagster.stages.data.eval_sets.test_set import Marking, TestSet, digest_of, has_labels
from xtrain_dagster.stages.evaluate.pins import ScorePins, SuitePin
from xtrain_dagster.stages.evaluate.rules import Rules
from xtrain_dagster.stages.evaluate.stages import ScoreInputs
from xtrain_dagster.stages.evaluate.suites import own_task, scorable


def todays_tests(recipe: Recipe, pins: ScorePins, inputs: ScoreInputs) -> Iterator[TestSet]:
    listed, shards = inputs.eval_items.path, inputs.dataset_shards.path
    from_files, from_data = read_items(listed), read_items(shards)
    reworded = {item.id: item for item in from_data.get(REWORDED, ())}
    for suite in pins.items.suites:
        if suite.path:
            items = [reworded.get(item.id, item) if suite.transform else item
                     for item in from_files[suite.name]]  # fmt: skip
        else:
            place = f"data.test_split: suite {suite.name}"
            items = scorable(suite, from_data.get(HELD_OUT, []), place)
        yield _suite(suite, items, recipe)
    for task in Tasks.read(listed / TASKS).tasks:
        if task.source == "harness":
            cap = recipe.eval.max_new_tokens if task.unit == "points" else None
            marking, items = (
                Marking(max_new_tokens=cap, harness=recipe.eval.harness),
                from_files[task.name],
            )
            yield TestSet(task=task, items=tuple(items), marking=marking, digest=digest_of(items))
    # Where it is only reported, the trainer's own rows do.
    if pins.supervised and (items := from_data.get(VALIDATION_LOSS) or validation_items(shards)):
        task = own_task(VALIDATION_LOSS, "validation", "loss", items)
        yield TestSet(task=task, items=tuple(items), marking=Marking())


def accepted_today(recipe: Recipe, pins: ScorePins, inputs: ScoreInputs, live: Path) -> Accepted:
    """Today's tests alone, under the system prompt of the live release in that folder."""
    rules = Rules((), recipe.eval.regression)
    counted = [test for test in todays_tests(recipe, pins, inputs) if rules.counts(test.task)]
    if not counted:
        raise UsageError("--accept-test: the recipe has no test that could refuse a model.")
    own = read_receipt(live).recipe["data"]["system_prompt"]
    tests = accepted_on(counted, recipe.data.system_prompt).asked_with(own)
    return Accepted(system_prompt=own, tests=tuple(tests))


def _suite(suite: SuitePin, items: list[Item], recipe: Recipe) -> TestSet:
    task = own_task(suite.name, "suite", suite.metric, items, suite.metric_sha256)
    cap = recipe.eval.max_new_tokens if task.unit == "points" else None
    test = TestSet(
        task=task,
        items=tuple(item.model_copy(update={"task": suite.name}) for item in items),
        marking=Marking(max_new_tokens=cap, metric_sha256=suite.metric_sha256),
        metric_code=suite.metric_code,
    )
    return test.with_task(
        labelled=has_labels(suite.metric, items, declared=bool(recipe.data.labels))
    )
