"""The tasks and items that every model is scored on."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.base.record import Record, Stored
from xtrain_dagster.recipe.evaluation import VALIDATION_LOSS
from xtrain_dagster.stages.data.eval_sets.answers import final_answer
from xtrain_dagster.stages.data.row import Message, Row, with_reply
from xtrain_dagster.stages.data.wording import fingerprint, joined_text, normalise

ITEMS = "items.jsonl"
TASKS = "tasks.json"
FEEDBACK_IDS = "eval_feedback.txt"
"""In `dataset_shards`, the `eval` rows that are `Item.from_feedback`, if there are any."""
HELD_OUT, REWORDED = "the held-out rows", "the reworded items"
"""In `dataset_shards`, the tasks of the items of `data.test_split` and of `data.transform`."""

Unit = Literal["points", "loss", "perplexity"]
"""Points are compared by their difference, the other two by their ratio."""


class Item(Record):
    task: str
    id: str
    prompt: str
    """The item's own question, without examples or system prompt."""
    text: str
    """The question and its reference answer; or a document."""
    reference: str = ""
    messages: tuple[Message, ...] = ()
    """For a suite, the true history. Empty for a document."""
    tools: tuple[dict[str, Any], ...] = ()
    reply: Message | None = None
    """For a suite, the turn that the model should give."""
    raw_prompt: int | None = None
    """A hash of its row's prompt before `data.transform`."""
    slices: dict[str, str] = {}
    teacher: str | None = None
    """The model that wrote the reference, unless a person did."""
    made_from: str | None = Field(default=None, exclude_if=lambda passage: passage is None)
    """For a written question, the id of its passage."""
    unredacted: tuple[int, int] | None = Field(default=None, exclude_if=lambda pair: pair is None)
    """`as_written`, where redaction has changed it since."""
    from_feedback: bool = Field(default=False, exclude_if=lambda is_so: not is_so)
    """Only feedback has its prompt, so it was picked by someone who had seen a release answer."""

    @property
    def question(self) -> str:
        """All that comes before the reply, in the form in which rows are compared."""
        return joined_text(self.messages) if self.messages else normalise(self.text)

    @property
    def as_written(self) -> tuple[int, int]:
        """Hashes of its question and its label."""
        return self.unredacted or (fingerprint(self.question), fingerprint(self.label))

    @property
    def origin(self) -> int:
        return self.as_written[0] if self.raw_prompt is None else self.raw_prompt

    @property
    def row_id(self) -> str:
        return self.id.partition(":")[0]

    @property
    def label(self) -> str:
        return self.reference.strip()

    @property
    def asking(self) -> str:
        """A hash of exactly what the model is given."""
        return hash_value([self.messages or self.text, self.tools])

    @property
    def content(self) -> str:
        """A hash of all in it that decides its score."""
        return hash_value([self.messages, self.tools, self.reply or self.text])


class Task(Record):
    name: str
    source: Literal["harness", "suite", "validation"]
    metric: str
    """For lm-eval's tasks, with the filter after a comma."""
    unit: Unit = "points"
    higher_is_better: bool = True
    items: int
    fingerprint: str
    """A hash of the items and of all else about the task that changes a score."""
    fewshot: int = 0
    chance: float | None = None
    """For multiple choice, the score of a guess."""
    labelled: bool = False
    """Its answers are labels, and each label is a slice."""
    basis: Literal["today", "live", "champion", "trained"] = "today"
    """The recipe's test, what a release was accepted on, or rows that were trained on."""
    of: str | None = None
    """The name that the recipe knows it by, where that is another."""
    agreement_with: str | None = Field(default=None, exclude_if=lambda name: name is None)
    """The teacher that wrote references of it. Its score is then agreement, and no accuracy."""

    @property
    def title(self) -> str:
        if self.agreement_with:
            return f"{self.name} (agreement with {self.agreement_with})"
        return self.name


class Tasks(Stored):
    tasks: tuple[Task, ...]
    notices: tuple[str, ...] = ()


def teachers_of(items: Iterable[Item]) -> str | None:
    """Those that wrote the references."""
    names = sorted({item.teacher for item in items if item.teacher})
    return " and ".join(names) or None


def write_items(folder: Path, items: Iterable[Item]) -> None:
    with (folder / ITEMS).open("w", encoding="utf-8") as file:
        file.writelines(item.model_dump_json(exclude_defaults=True) + "\n" for item in items)


def read_items(folder: Path) -> dict[str, list[Item]]:
    """By task."""
    items: dict[str, list[Item]] = {}
    with (folder / ITEMS).open("rb") as file:
        for item in map(Item.model_validate_json, file):
            items.setdefault(item.task, []).append(item)
    return items


def turn_items(
    task: str, row: Row, system_prompt: str | None = None, *, unanswered: bool = False
) -> Iterator[Item]:
    """One for each reply, asked with the true history; or one for a document.

    With `unanswered`, a prompt alone gives one too, whose reference is empty.
    """
    turns = with_reply(row)
    if not turns:
        yield item_of(task, row.id, row, turns)
        return
    if row.label is False or (row.kind == "prompt" and not row.text and not unanswered):
        return
    if system_prompt and turns[0]["role"] != "system":
        turns.insert(0, {"role": "system", "content": system_prompt})
    for n, turn in enumerate(turns):
        if n and turn["role"] == "assistant" and turn.get("weight") != 0:
            history = [t | {"weight": 0} if t["role"] == "assistant" else t for t in turns[:n]]
            yield item_of(task, f"{row.id}:{n}", row, [*history, turn])


def whole_item(task: str, row: Row) -> Item:
    """With all its replies, as the trainer scores it."""
    return item_of(task, row.id, row, with_reply(row))


def validation_items(shards: Path) -> list[Item]:
    """The rows that the trainer validates on."""
    if not any(shards.glob("eval-*.parquet")):
        return []
    from xtrain_dagster.stages.data.shards import read_marks, read_split  # It loads pyarrow.

    rows = sorted(read_split(shards, "eval"), key=lambda row: row.id)
    marks = {
        each["id"]: {
            "teacher": each["teacher"],
            "made_from": each["document"] and each["made_from"],
        }
        for each in read_marks(shards, "eval").to_pylist()
    }
    if (path := shards / FEEDBACK_IDS).exists():
        marks |= {row_id: {"from_feedback": True} for row_id in path.read_text("utf-8").split()}
    items = (whole_item(VALIDATION_LOSS, row) for row in rows)
    return [item.model_copy(update=marks.get(item.id)) for item in items]


def item_of(task: str, item_id: str, row: Row, turns: list[Message]) -> Item:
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
