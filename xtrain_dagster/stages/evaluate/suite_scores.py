"""Scoring the user's rows: generated answers through lm-eval, and losses."""

from collections.abc import Iterator, Sequence
from typing import Any

import datasets
from lm_eval.api.task import ConfigurableTask
from lm_eval.evaluator import evaluate

from xtrain_dagster.inference.engine import UNENDED, Passage
from xtrain_dagster.stages.data.eval_sets.items import Item, Task
from xtrain_dagster.stages.evaluate.metrics import Metric
from xtrain_dagster.stages.evaluate.scores import TaskScores
from xtrain_dagster.stages.evaluate.subject import MUST_END, PROMPT_TOKENS, Subject

# With these, an answer much longer than every reference is wrong, so it need not be finished.
WHOLE_ANSWER_METRICS = ("exact_match", "json_match")
OPEN_ANSWER_TOKENS = 256
LOSS_WINDOW = 4096


def score_answers(subject: Subject, task: Task, items: list[Item], metric: Metric) -> TaskScores:
    documents = datasets.Dataset.from_dict(
        {
            "index": list(range(len(items))),
            "question": [item.prompt for item in items],
            "reference": [item.reference for item in items],
            PROMPT_TOKENS: [subject.encoder.prompt(item.messages, item.tools) for item in items],
        }
    )

    def mark(document: dict[str, Any], answers: list[str]) -> dict[str, float]:
        # The metric sees every answer, so that a broken one fails on the baseline, before training.
        earned = metric(answers[0].removeprefix(UNENDED), items[document["index"]])
        return {"mark": 0.0 if answers[0].startswith(UNENDED) else earned}

    class Suite(ConfigurableTask):
        def download(self, *_: object, **__: object) -> None:
            self.dataset = {"test": documents}

    config = {
        "task": "suite",
        "test_split": "test",
        "num_fewshot": 0,
        "doc_to_text": "question",
        "doc_to_target": "reference",
        "generation_kwargs": {
            "until": [],
            "max_gen_toks": _answer_tokens(subject, task, items),
            MUST_END: subject.chat,  # A plain base model was never taught to stop.
        },
        "process_results": mark,
        "metric_list": [{"metric": "mark", "aggregation": "mean", "higher_is_better": True}],
    }
    tasks = {"tasks": {"suite": Suite(config=config)}}
    samples = evaluate(lm=subject, task_dict=tasks, bootstrap_iters=0)["samples"]["suite"]
    return TaskScores(
        fingerprint=task.fingerprint,
        values=tuple(100 * sample["mark"] for sample in samples),
        weights=(1.0,) * len(samples),
        answers=tuple(sample["filtered_resps"][0] for sample in samples),
    )


def score_loss(subject: Subject, task: Task, items: list[Item]) -> TaskScores:
    size = min(subject.context, LOSS_WINDOW)
    documents = [list(windows(*_encode(subject, item), size)) for item in items]
    return TaskScores(
        fingerprint=task.fingerprint,
        values=tuple(-total for total in subject.summed(documents)),
        weights=tuple(sum(len(each.targets) for each in document) for document in documents),
    )


def windows(tokens: Sequence[int], is_target: Sequence[bool], size: int) -> Iterator[Passage]:
    """Scores every target once; past the first window, with at least half a window before it."""
    start, scored_to = 0, 1
    while scored_to < len(tokens):
        end = min(start + size, len(tokens))
        if targets := [n - start for n in range(scored_to, end) if is_target[n]]:
            yield Passage(tuple(tokens[start:end]), targets)
        start, scored_to = start + size // 2, end


def _encode(subject: Subject, item: Item) -> tuple[Sequence[int], Sequence[bool]]:
    if item.reply is not None:
        return subject.encoder.conversation([*item.messages, item.reply], item.tools)
    tokens = subject.encoder.document(item.text)
    return tokens, [True] * len(tokens)


def _answer_tokens(subject: Subject, task: Task, items: list[Item]) -> int:
    longest = max(len(subject.tok_encode(item.reference, False)) for item in items)
    fitting = 2 * longest + 8
    return fitting if task.metric in WHOLE_ANSWER_METRICS else max(fitting, OPEN_ANSWER_TOKENS)
