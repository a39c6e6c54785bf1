"""What a release was accepted on. Every later candidate must hold up on it too."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from xtrain_dagster.base.errors import cause_of
from xtrain_dagster.base.record import Record, Stored
from xtrain_dagster.releases.receipt import read_receipt
from xtrain_dagster.releases.release import Reference
from xtrain_dagster.stages.data.eval_sets.excluded_items import not_excluded
from xtrain_dagster.stages.data.eval_sets.items import Task, read_items, validation_items
from xtrain_dagster.stages.data.eval_sets.test_set import Marking, TestSet, digest_of, has_labels
from xtrain_dagster.stages.data.excluded_hashes import Exclusions
from xtrain_dagster.stages.data.stages import DATASET_SHARDS
from xtrain_dagster.store.store import Store


class MissingEvidenceError(Exception):
    """Why a candidate cannot be compared with a release. It ends a sentence."""


class Accepted(Stored):
    FORMAT = 3

    system_prompt: str | None = None
    tests: tuple[TestSet, ...] = ()
    answering: str | None = None
    """In an operator's test, the identity of the labels, schema and cap that they accepted too."""

    def without(self, exclusions: Exclusions) -> "Accepted":
        def rest(test: TestSet) -> TestSet:
            items = not_excluded(test.items, exclusions)
            if not (gone := len(test.items) - len(items)):
                return test
            return test.with_items(items).model_copy(update={"erased": test.erased + gone})

        return self.model_copy(update={"tests": tuple(map(rest, self.tests))})

    def asked_with(self, system_prompt: str | None) -> list[TestSet]:
        return [test.with_system_prompt(self.system_prompt, system_prompt) for test in self.tests]


class _ReportedTask(Record):
    task: Task


class _Format1Report(Stored):
    tasks: tuple[_ReportedTask, ...]


def accepted_on(
    today: Sequence[TestSet], system_prompt: str | None, before: Accepted | None = None
) -> Accepted:
    """Today's tests that count, and all that the release before was accepted on.

    Without those, an equal model accepted on a shortened test would let a worse one pass next.
    """
    earlier = before.asked_with(system_prompt) if before else []
    earlier = [old.model_copy(update={"erased": 0}) for old in earlier if old.task.items]
    tests = [old for old in earlier if not any(new.covers(old) for new in today)]
    for new in today:
        alike = (n for n, old in enumerate(tests) if old.task.name == new.task.name)
        at = next((n for n in alike if tests[n].marks_like(new)), None)
        if at is not None:
            tests[at] = _joined(tests[at], new)
        else:
            tests.append(new.model_copy(update={"items": ()}) if new.digest else new)
    return Accepted(system_prompt=system_prompt, tests=tuple(tests))


def read_accepted(reference: Reference, store: Store) -> Accepted:
    """Raises MissingEvidenceError."""
    if reference.damage:
        raise MissingEvidenceError(reference.damage)
    try:
        if reference.test:
            return Accepted.read(reference.test)
        return _from_format_1(reference, store)
    except (OSError, ValueError) as error:
        raise MissingEvidenceError(f"its test cannot be read ({cause_of(error)})") from None


def _joined(old: TestSet, new: TestSet) -> TestSet:
    """Where the two give one question different answers, the old one holds until it is let go."""
    today = {item.content: item for item in new.items}
    kept = [
        item.model_copy(update={"slices": item.slices | today.get(item.content, item).slices})
        for item in old.items
    ]
    asked = {item.asking for item in kept}
    joined = old.with_items([*kept, *(item for item in new.items if item.asking not in asked)])
    return joined.with_task(labelled=old.task.labelled or new.task.labelled)


def _from_format_1(reference: Reference, store: Store) -> Accepted:
    """Such a release has its report and its recipe, and the store has its items."""
    release, receipt = reference.release, read_receipt(reference.folder)
    report = _Format1Report.read(reference.folder / release.test_name)
    settings = receipt.recipe["eval"]

    def stored(stage: str) -> Path:
        key = release.entries[stage]
        if entry := store.get(stage, key):
            return entry.path
        raise MissingEvidenceError(f"its items are gone from {store.root / stage / key}")

    tests = []
    for task in (each.task for each in report.tasks):
        if settings["regression"]["per_task"].get(task.name) == "report_only":
            continue
        if task.source == "validation":
            items = validation_items(stored(DATASET_SHARDS.name))
        else:
            items = read_items(stored("eval_items"))[task.name]
        cap = settings["max_new_tokens"] if task.unit == "points" else None
        if task.source == "harness":
            marking = Marking(max_new_tokens=cap, harness=settings["harness"])
            tests.append(TestSet(task=task, items=(), marking=marking, digest=digest_of(items)))
            continue
        pins: Any = store.get("eval_items", release.entries["eval_items"])
        pin = pins.manifest.ingredients.pinned[f"suite {task.name}"] if ":" in task.metric else None
        marking = Marking(max_new_tokens=cap, metric_sha256=pin and pin[2])
        test = TestSet(task=task, items=tuple(items), marking=marking)
        tests.append(test.with_task(labelled=has_labels(task.metric, items, declared=False)))
    return Accepted(system_prompt=receipt.recipe["data"]["system_prompt"], tests=tuple(tests))
