"""Builds `eval_items`."""

from collections import Counter

from xtrain_dagster.base.hashing import hash_file, hash_value
from xtrain_dagster.base.numbers import first_few
from xtrain_dagster.core.stage import Job, Reporter
from xtrain_dagster.recipe.evaluation import JUDGED
from xtrain_dagster.stages.data.eval_sets.items import ITEMS, TASKS, Item, Task, Tasks, write_items
from xtrain_dagster.stages.data.excluded_hashes import Exclusions
from xtrain_dagster.stages.data.redacting.counts import replaced_notice
from xtrain_dagster.stages.evaluate.figures import ItemMetrics
from xtrain_dagster.stages.evaluate.pins import ItemPins
from xtrain_dagster.stages.evaluate.stages import ItemInputs
from xtrain_dagster.stages.evaluate.suites import read_suite
from xtrain_dagster.store.entry import Output


def build(job: Job[ItemPins, ItemInputs], reporter: Reporter) -> Output:
    harness = job.recipe.eval.harness
    read: list[tuple[Task, list[Item]]] = []
    notices = []
    exclusions = Exclusions.of(job.invocation.home, job.invocation.file.name, job.pins.excluded)
    for suite in (suite for suite in job.pins.suites if suite.path):
        unread: list[str] = []
        redactor, replaced = job.invocation.redactor, Counter[str]()
        task, items = read_suite(
            suite, job.recipe.data, exclusions, unread.append, redactor, replaced
        )
        if replaced:
            notices.append(replaced_notice(replaced, f"the suite {suite.name}"))
        if unread:
            notices.append(f"Not read for the suite {suite.name}: {first_few(unread)}.")
        if suite.metric == JUDGED and (bare := sum(not item.label for item in items)):
            notices.append(
                f"{suite.name}: {bare:,} of {len(items):,} items are marked without a reference, "
                "because theirs is absent, blank, or a word for no value, such as null or NaN."
            )
        read.append((task, items))
        as_written = sum(item.raw_prompt is None for item in items)
        if suite.transform and as_written:
            notices.append(
                f"data.transform drops or cannot read {as_written} items of {suite.name}. Those "
                "that are rows of the data too are asked in the form of those rows, and the others "
                "as they are written."
            )
    for pin in job.pins.harness:
        from xtrain_dagster.stages.evaluate.harness import load_task

        reporter.log(f"Loading the items of {pin.name}")
        loaded = load_task(pin, harness)
        read.append((loaded.task, loaded.items))

    tasks = tuple(task for task, _ in read)
    notices += [
        f"{pin.asked_as} is scored as lm-eval's {pin.name}, because the model is asked in a chat."
        for pin in job.pins.harness
        if pin.asked_as != pin.name
    ]
    notices += [
        f"{name} was left out, because it runs the code that a model writes. To include it, set "
        "eval.harness.allow_code_execution: true."
        for name in job.pins.left_out
    ]
    notices += [
        f"{task.name} is zero-shot by design, so eval.harness.fewshot did not apply to it."
        for task in tasks
        if task.source == "harness" and harness.fewshot and not task.fewshot
    ]
    own = [(suite.name, suite.content()) for suite in job.pins.suites if not suite.path]
    write_items(job.out, (item for _, items in read for item in items))
    Tasks(tasks=tasks, notices=tuple(notices)).write(job.out / TASKS)
    fingerprints = [(task.name, task.fingerprint) for task in tasks]
    return Output(
        identity=hash_value([fingerprints, hash_file(job.out / ITEMS), own, job.pins.excluded]),
        metrics=ItemMetrics(items={task.name: task.items for task in tasks}).as_json(),
        notices=tuple(notices),
    )
