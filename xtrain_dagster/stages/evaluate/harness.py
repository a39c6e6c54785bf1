"""Loading one of lm-eval's tasks, groups or tags, and stating the one metric it is judged by."""

import json
import re
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import datasets
from lm_eval.tasks import TaskManager

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.recipe.evaluation import Harness
from xtrain_dagster.stages.data.eval_sets.accepted import MissingEvidenceError
from xtrain_dagster.stages.data.eval_sets.items import Item, Task, Unit
from xtrain_dagster.stages.data.eval_sets.test_set import TestSet, digest_of
from xtrain_dagster.stages.evaluate.catalog import FIELD
from xtrain_dagster.stages.evaluate.pins import HarnessPin, pin_tasks
from xtrain_dagster.stages.evaluate.sandbox import code_eval_in_sandbox
from xtrain_dagster.stages.evaluate.stages import ScoreJob

MEANS = ("mean", "nanmean")
UNITS: dict[str, Unit] = {
    "perplexity": "perplexity",
    "weighted_perplexity": "perplexity",
    "bits_per_byte": "loss",
}
# The others run from 0 to 1.
IN_PERCENT = re.compile("bleu|chrf|^ter$|^rouge._(max|diff)$|^(best_|HasAns_|NoAns_)?exact$")


@dataclass(frozen=True)
class Leaf:
    """One of lm-eval's own tasks. A group has many."""

    name: str
    task: Any
    documents: list[dict[str, Any]]
    metric: str
    filter: str
    weight: float
    """Of each item."""

    @property
    def aggregation(self) -> Any:
        return self.task.aggregation()[self.metric]

    @property
    def unit(self) -> Unit:
        return UNITS.get(self.aggregation.__name__, "points")

    @property
    def scale(self) -> float:
        return 1 if IN_PERCENT.search(self.metric) else 100

    @property
    def generates(self) -> bool:
        return self.task.OUTPUT_TYPE == "generate_until"

    def choices(self, document: dict[str, Any]) -> list[str]:
        has_choices = self.task.config.doc_to_choice is not None
        return list(self.task.doc_to_choice(document)) if has_choices else []


@dataclass(frozen=True)
class HarnessTask:
    task: Task
    items: list[Item]
    leaves: list[Leaf]
    limit: int | None


def load_task(pin: HarnessPin, harness: Harness) -> HarnessTask:
    try:
        with _loading(pin):
            manager = TaskManager(include_path=list(pin.folders), include_defaults=False)
            found = manager.load(pin.name)
            group = found["groups"].get(pin.name)
            aggregate = next(iter(getattr(group, "aggregate_metric_list", None) or ()), None)
            tasks = sorted(found["tasks"].items())
            leaves = [_leaf(name, task, aggregate, harness) for name, task in tasks]
            items = [item for leaf in leaves for item in _items(pin.name, leaf)]
    except UsageError:
        raise
    except Exception as error:  # Task files run code of their own, which may raise anything.
        cause = " ".join(str(error).split())[:300]
        raise UsageError(
            f"{FIELD}: lm-eval cannot load {pin.name} ({type(error).__name__}: {cause}). "
            "Without the Hub, put its data under eval.harness.data_dir."
        ) from None
    kinds = {(leaf.unit, leaf.task.higher_is_better()[leaf.metric] is not False) for leaf in leaves}
    if len(kinds) != 1:
        raise UsageError(
            f"{FIELD}: the tasks of {pin.name} have metrics that cannot be added up. "
            f"Name them one by one: {', '.join(leaf.name for leaf in leaves)}."
        )
    ((unit, higher_is_better),) = kinds
    content = [
        [leaf.name, leaf.task.config.num_fewshot, json.dumps(leaf.documents, default=str)]
        for leaf in leaves
    ]
    task = Task(
        name=pin.name,
        source="harness",
        metric=" / ".join(dict.fromkeys(f"{leaf.metric},{leaf.filter}" for leaf in leaves)),
        unit=unit,
        higher_is_better=higher_is_better,
        items=len(items),
        fingerprint=hash_value([pin.digest, content]),
        fewshot=max(leaf.task.config.num_fewshot for leaf in leaves),
        chance=_chance(leaves),
        of=pin.asked_as if pin.asked_as != pin.name else None,
    )
    return HarnessTask(task, items, leaves, harness.limit)


def load_todays(test: TestSet, job: ScoreJob) -> HarnessTask:
    pin = next(each for each in job.pins.items.harness if each.name == test.task.name)
    loaded = load_task(pin, job.recipe.eval.harness)
    if loaded.task.fingerprint != test.task.fingerprint:
        raise UsageError(
            f"The items of {test.task.name} have changed since they were listed. "
            "Run again with --force eval_items."
        )
    return loaded


def load_earlier(test: TestSet, job: ScoreJob) -> HarnessTask:
    """A task that a release was accepted on, with the settings of that day."""
    assert test.marking.harness is not None, "an lm-eval task keeps its settings"
    name = test.task.of or test.task.name
    harness = test.marking.harness.model_copy(update={"tasks": (name,)})
    try:
        (pin,), _ = pin_tasks(job.invocation, harness)  # A task that is named is never left out.
        loaded = load_task(pin, harness)
    except UsageError as error:
        raise MissingEvidenceError(str(error).rstrip(".")) from None
    is_same = (digest_of(loaded.items), loaded.task.metric) == (test.digest, test.task.metric)
    if not is_same and pin.name == pin.asked_as:
        raise MissingEvidenceError(f"lm-eval's {name} has other items or another metric now")
    return loaded


@contextmanager
def _loading(pin: HarnessPin) -> Iterator[None]:
    # `datasets` would otherwise report each use of its JSON or CSV reader to its makers.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    if pin.data_dir and any(folder.name == "ifeval" for folder in pin.folders):
        _find_sentence_tables(pin.name, pin.data_dir / "nltk_data")
    # It takes a folder in the working directory in preference to a Hub id of the same name.
    with chdir(pin.data_dir or Path.cwd()), code_eval_in_sandbox(pin.runs_code):
        yield


def _find_sentence_tables(task: str, folder: Path) -> None:
    """Before the task's own code would try to download them."""
    import nltk

    if str(folder) not in nltk.data.path:
        nltk.data.path.append(str(folder))
    try:
        nltk.data.find("tokenizers/punkt_tab")
    except LookupError:
        raise UsageError(
            f"eval.harness.data_dir: {task} needs NLTK's sentence tables. Set NLTK_DATA, or run "
            f"on a machine with a network: python -m nltk.downloader -d {folder} punkt_tab"
        ) from None


def _leaf(name: str, task: Any, aggregate: Any, harness: Harness) -> Leaf:
    if getattr(task, "MULTIMODAL", False):
        raise UsageError(f"{FIELD}: {name} needs images or sound, and xtrain scores text.")
    by_design = task.get_config("num_fewshot") == 0 or task.OUTPUT_TYPE == "loglikelihood_rolling"
    task.set_config(key="num_fewshot", value=0 if by_design else harness.fewshot)
    documents = [document for _, document in task.doc_iterator(limit=harness.limit)]
    aggregations = task.aggregation()
    by_item = [key for key, how in aggregations.items() if how.__name__ in (*MEANS, *UNITS)]
    metrics = [key for key in aggregations if aggregate and key == aggregate.metric]
    own_filters = [each["name"] for each in task.config.filter_list or ()] or ["none"]
    filters = [key for key in (aggregate and aggregate.filter_list) or () if key in own_filters]
    by_size = aggregate is None or aggregate.weight_by_size
    return Leaf(
        name=name,
        task=task,
        documents=documents,
        metric=[*metrics, *by_item, *aggregations][0],
        filter=[*filters, *own_filters][0],
        weight=1.0 if by_size else 1 / len(documents),
    )


def _items(task: str, leaf: Leaf) -> Iterator[Item]:
    for n, document in enumerate(leaf.documents):
        question, target = leaf.task.doc_to_text(document), leaf.task.doc_to_target(document)
        choices = leaf.choices(document)
        if isinstance(question, int):  # The choices are beginnings, and the target ends them all.
            question = choices[question]
        target = next(iter(target), "") if isinstance(target, list) else target
        if isinstance(target, int):
            target = choices[target] if 0 <= target < len(choices) else ""
        # HumanEval's target is its tests, but a leaked row would hold its solution.
        solution = document.get("canonical_solution", target)
        yield Item(
            task=task,
            id=f"{leaf.name}:{n}",
            prompt=_own_question(str(question or target), document),
            text=f"{question}\n{solution}".strip(),
            reference=str(solution),
        )


def _own_question(rendered: str, document: dict[str, Any]) -> str:
    """Without a bare frame such as "Question: … Answer:", which training rows would not have."""
    fields = [value.strip() for value in document.values() if isinstance(value, str)]
    longest = max((field for field in fields if field in rendered), key=len, default="")
    return longest if longest and len(rendered) - len(longest) <= 24 else rendered


def _chance(leaves: list[Leaf]) -> float | None:
    if not all(
        leaf.task.OUTPUT_TYPE == "multiple_choice" and leaf.metric.startswith("acc")
        for leaf in leaves
    ):
        return None
    pairs = [(leaf, document) for leaf in leaves for document in leaf.documents]
    guesses = [100 / max(1, len(leaf.choices(document))) for leaf, document in pairs]
    return fmean(guesses, [leaf.weight for leaf, _ in pairs])
