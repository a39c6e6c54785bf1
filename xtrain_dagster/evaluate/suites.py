"""The user's own rows as items: a suite's file, and the validation set."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from xtrain_dagster.data.row import Message, Row, with_reply
from xtrain_dagster.errors import PassingError, UsageError
from xtrain_dagster.evaluate.answers import UNREADABLE, final_answer, read_json
from xtrain_dagster.evaluate.items import Item, Task
from xtrain_dagster.evaluate.metrics import metric_of
from xtrain_dagster.evaluate.pins import SuitePin
from xtrain_dagster.hashing import hash_file, hash_value
from xtrain_dagster.recipe.data import Data
from xtrain_dagster.recipe.evaluation import VALIDATION_LOSS


def read_suite(suite: SuitePin, data: Data) -> tuple[Task, list[Item]]:
    from xtrain_dagster.data.rows_file import read_rows

    place = f"{suite.path}: suite {suite.name}"
    rows = read_rows(suite.path, data.columns)
    items = [item for row in rows for item in _turns(suite.name, row, data.system_prompt)]
    if hash_file(suite.path) != suite.sha256:
        raise PassingError(f"{suite.path} changed during the run. Run it again.")
    if suite.metric != "loss":
        if any(item.reply is None for item in items):
            raise UsageError(f"{place} holds plain text, which only the metric loss can score.")
        metric_of(suite)
    if suite.metric in ("exact_match", "contains", "json_match"):
        # A turn that only calls a tool has no text to compare; it stays in later turns' history.
        items = [item for item in items if item.reply and _has_text(item.reply)]
    if not items:
        raise UsageError(f"{place} has no reference answer that {suite.metric} can score.")
    for item in items if suite.metric == "json_match" else ():
        if read_json(item.reference) is UNREADABLE:
            raise UsageError(
                f"{place} uses json_match, but the answer to {item.prompt[:60]!r} is not JSON."
            )
    is_loss = suite.metric == "loss"
    task = Task(
        name=suite.name,
        source="suite",
        metric=suite.metric,
        unit="loss" if is_loss else "points",
        higher_is_better=not is_loss,
        items=len(items),
        fingerprint=_fingerprint(items, suite.metric, suite.metric_sha256),
    )
    return task, items


def read_validation(shards: Path) -> tuple[Task, list[Item]] | None:
    """Each held-out row is one item, with all its assistant turns, as the trainer scores it."""
    if not any(shards.glob("eval-*.parquet")):
        return None
    from xtrain_dagster.data.shards import read_split

    items = []
    for row in sorted(read_split(shards, "eval"), key=lambda row: row.id):
        turns = with_reply(row)
        items.append(_item(VALIDATION_LOSS, row.id, row, turns))
    task = Task(
        name=VALIDATION_LOSS,
        source="validation",
        metric="loss",
        unit="loss",
        higher_is_better=False,
        items=len(items),
        fingerprint=_fingerprint(items, "loss"),
    )
    return (task, items) if items else None


def _has_text(reply: Message) -> bool:
    return bool(final_answer(reply["content"]).strip())


def _turns(task: str, row: Row, system_prompt: str | None) -> Iterator[Item]:
    turns = with_reply(row)
    if not turns:
        yield _item(task, row.id, row, turns)
        return
    if row.label is False or (row.kind == "prompt" and not row.text):
        return
    if system_prompt and turns[0]["role"] != "system":
        turns.insert(0, {"role": "system", "content": system_prompt})
    for n, turn in enumerate(turns):
        if n and turn["role"] == "assistant" and turn.get("weight") != 0:
            history = [t | {"weight": 0} if t["role"] == "assistant" else t for t in turns[:n]]
            yield _item(task, f"{row.id}:{n}", row, [*history, turn])


def _item(task: str, item_id: str, row: Row, turns: list[Message]) -> Item:
    if not turns:
        return Item(task=task, id=item_id, prompt=row.text, text=row.text)
    *history, reply = turns
    prompt = next((turn["content"] for turn in reversed(history) if turn["role"] == "user"), "")
    calls = [json.dumps(c["function"], ensure_ascii=False) for c in reply.get("tool_calls") or ()]
    reference = final_answer(reply["content"]) or "\n".join(calls)
    return Item(
        task=task,
        id=item_id,
        prompt=prompt,
        text=f"{prompt}\n{reference}",
        reference=reference,
        messages=tuple(history),
        tools=row.tools,
        reply=reply,
    )


def _fingerprint(items: Iterable[Item], *marking: str | None) -> str:
    contents = [hash_value([item.messages, item.tools, item.reply or item.text]) for item in items]
    return hash_value([contents, marking])
