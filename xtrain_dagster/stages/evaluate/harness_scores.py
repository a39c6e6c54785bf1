"""Running lm-eval's tasks, and turning its samples into scores that can be paired."""

import math
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from lm_eval.evaluator import evaluate

from xtrain_dagster.stages.evaluate.harness import MEANS, HarnessTask, Leaf
from xtrain_dagster.stages.evaluate.scores import TaskScores
from xtrain_dagster.stages.evaluate.subject import Subject

# As the lm_eval command seeds them, so that both pick the same examples.
PYTHON_SEED, OTHER_SEED = 0, 1234
JACKKNIFE_BLOCKS = 40

Sample = dict[str, Any]


def score_harness(subject: Subject, loaded: HarnessTask) -> TaskScores:
    samples: dict[str, list[Sample]] = {}
    for generates in (True, False):
        tasks = {leaf.name: leaf.task for leaf in loaded.leaves if leaf.generates == generates}
        if tasks:
            subject.for_likelihood = not generates
            samples |= _run(subject, tasks, loaded.limit)
    pairs, answers = [], []
    for leaf in loaded.leaves:
        own = [sample for sample in samples[leaf.name] if sample["filter"] == leaf.filter]
        pairs += _values(leaf, own)
        if leaf.aggregation.__name__ in MEANS:
            answers += [_answer(leaf, sample) for sample in own]
    return TaskScores(
        fingerprint=loaded.task.fingerprint,
        values=tuple(value for value, _ in pairs),
        weights=tuple(weight for _, weight in pairs),
        answers=tuple(answers) if len(answers) == len(loaded.items) else (),
    )


def jackknife(
    marks: list[Any], aggregate: Callable[[list[Any]], float]
) -> Iterator[tuple[float, int]]:
    """A score of the whole set, such as F1, as the shares and sizes of blocks of items.

    The shares average to the score, and vary as the score would on other items.
    """
    whole, count = float(aggregate(marks)), min(JACKKNIFE_BLOCKS, len(marks))
    sizes = [len(marks[block::count]) for block in range(count)]
    without = [
        float(aggregate([mark for n, mark in enumerate(marks) if n % count != block] or marks))
        for block in range(count)
    ]
    centre = float(np.average(without, weights=sizes))
    for score, size in zip(without, sizes, strict=True):
        yield whole + (count - 1) * (centre - score), size


def _run(subject: Subject, tasks: dict[str, Any], limit: int | None) -> dict[str, list[Sample]]:
    random.seed(PYTHON_SEED)
    np.random.seed(OTHER_SEED)
    torch.manual_seed(OTHER_SEED)
    for task in tasks.values():
        task.set_fewshot_seed(seed=OTHER_SEED)
    results = evaluate(
        lm=subject,
        task_dict={"tasks": tasks},
        limit=limit,
        bootstrap_iters=0,
        apply_chat_template=subject.chat,
        fewshot_as_multiturn=subject.chat,
        confirm_run_unsafe_code=True,  # Without consent, such a task is never loaded.
    )
    return results["samples"]


def _values(leaf: Leaf, samples: list[Sample]) -> list[tuple[float, float]]:
    # A metric function may name its own result, as pass_at_k gives pass@1.
    marks = [each[leaf.metric if leaf.metric in each else each["metrics"][0]] for each in samples]
    how, factor = leaf.aggregation.__name__, leaf.scale * leaf.weight
    if how == "perplexity":
        return [(-log_probability, 1) for log_probability in marks]
    if leaf.unit != "points":
        base = math.log(2) if how == "bits_per_byte" else 1
        return [(-log_probability / base, length) for log_probability, length in marks]
    if how == "mean":
        return [(factor * float(mark), leaf.weight) for mark in marks]
    if how == "nanmean":
        return [(0, 0) if math.isnan(mark) else (factor * mark, leaf.weight) for mark in marks]
    blocks = jackknife(marks, leaf.aggregation)
    return [(factor * share * size, leaf.weight * size) for share, size in blocks]


def _answer(leaf: Leaf, sample: Sample) -> str:
    responses = [repeats[0] for repeats in sample["resps"]]
    if leaf.generates:
        return str(responses[0])
    if choices := leaf.choices(sample["doc"]):
        lengths = [len(choice) if leaf.metric == "acc_norm" else 1 for choice in choices]
        scores = [each[0] / (length or 1) for each, length in zip(responses, lengths, strict=False)]
        return str(choices[scores.index(max(scores))])
    return ""
