"""Scoring the user's rows: generated answers, and losses."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from xtrain_dagster.inference.answering import Answering
from xtrain_dagster.inference.engine import UNENDED, Decoding, Passage
from xtrain_dagster.recipe.evaluation import JUDGED
from xtrain_dagster.stages.data.eval_sets.items import Item, Task
from xtrain_dagster.stages.data.tokens.encoder import Masked
from xtrain_dagster.stages.evaluate.metrics import Metric
from xtrain_dagster.stages.evaluate.scores import TaskScores
from xtrain_dagster.stages.evaluate.subject import Subject

# With these, an answer much longer than every reference is wrong, so it need not be finished.
WHOLE_ANSWER_METRICS = ("exact_match", "json_match")
OPEN_ANSWER_TOKENS = 256
UNREFERENCED_ANSWER_TOKENS = 512
LOSS_WINDOW = 4096


def score_answers(
    subject: Subject,
    task: Task,
    items: list[Item],
    metric: Metric,
    schema: Mapping[str, Any] | None = None,
) -> TaskScores:
    prompts = [tuple(subject.encoder.prompt(item.messages, item.tools)) for item in items]
    # A plain base model was never taught to stop.
    decoding = Decoding(_answer_tokens(subject, task, items), must_end=subject.chat)
    if schema is not None:  # A long answer may still have most of its fields right.
        cap = max(decoding.max_new_tokens, OPEN_ANSWER_TOKENS)
        decoding = Decoding(cap, must_end=True, schema=schema)
    tools = [item.tools for item in items]
    advance, expects_calls = subject.progress(len(items)), task.metric == "tool_call"
    answers = tuple(subject.answers(prompts, decoding, advance, tools, expects_calls=expects_calls))
    return marked(task, items, answers, metric)


def marked(task: Task, items: Sequence[Item], answers: Sequence[str], metric: Metric) -> TaskScores:
    values = []
    for item, answer in zip(items, answers, strict=True):
        # The metric sees every answer, so that a broken one fails on the baseline, before training.
        mark = metric(answer.removeprefix(UNENDED), item)
        values.append(0.0 if answer.startswith(UNENDED) else 100 * mark)
    return TaskScores.of_marks(task, values, tuple(answers))


def score_labels(
    subject: Subject, task: Task, items: list[Item], metric: Metric, answering: Answering
) -> TaskScores:
    prompts = [tuple(subject.encoder.prompt(item.messages, item.tools)) for item in items]
    labels, probabilities = zip(*subject.labels(prompts, answering), strict=True)
    points = [100 * metric(label, item) for label, item in zip(labels, items, strict=True)]
    scores = TaskScores.of_marks(task, points, labels)
    return scores.model_copy(update={"probabilities": probabilities})


def score_loss(subject: Subject, task: Task, items: list[Item]) -> TaskScores:
    size = min(subject.context, LOSS_WINDOW)
    documents = [
        [passage for each in _encode(subject, item) for passage in windows(*each, size)]
        for item in items
    ]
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


def _encode(subject: Subject, item: Item) -> list[Masked]:
    if item.reply is not None:
        return subject.encoder.sequences([*item.messages, item.reply], item.tools, proved=False)
    tokens = subject.encoder.document(item.text)
    return [Masked(tokens, [True] * len(tokens))]


def _answer_tokens(subject: Subject, task: Task, items: list[Item]) -> int:
    longest = max(len(subject.tok_encode(item.reference, False)) for item in items)
    fitting = 2 * longest + 8
    if task.metric == JUDGED and not all(item.label for item in items):
        return max(fitting, UNREFERENCED_ANSWER_TOKENS)
    return fitting if task.metric in WHOLE_ANSWER_METRICS else max(fitting, OPEN_ANSWER_TOKENS)
