"""Tests under `data.redact`: a suite's items, and those that a release kept from before it."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from xtrain_dagster.base.hashing import hash_text
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.personal_data.redactor import Redactor
from xtrain_dagster.releases.release import Reference
from xtrain_dagster.stages.data.eval_sets.accepted import Accepted, read_accepted
from xtrain_dagster.stages.data.eval_sets.items import Item, item_of
from xtrain_dagster.stages.data.eval_sets.test_set import TestSet
from xtrain_dagster.stages.data.row import Row


def redacted_items(
    items: Sequence[Item], redactor: Redactor, counts: Counter[str] | None = None
) -> list[Item]:
    """Each keeps its id and its origin. A chat's items go together, and its turns count once."""
    chats: dict[str, list[int]] = {}
    for at, item in enumerate(items):
        chats.setdefault(item.row_id, []).append(at)

    def redacted(one: Redactor, chat: list[int], counted: Counter[str] | None) -> dict[int, Item]:
        last = items[chat[-1]].id
        return {
            at: _redacted(items[at], one, counted if items[at].id == last else None) for at in chat
        }

    done = redactor.batch(redacted, [*chats.values()], counts)
    by_place = {at: item for chat in done for at, item in chat.items()}
    return [by_place[at] for at in range(len(items))]


def read_redacted(reference: Reference, invocation: Invocation) -> Accepted:
    """As `read_accepted`, without what the recipe redacts today."""
    accepted = read_accepted(reference, invocation.store)
    return redacted_tests(accepted, invocation.redactor) if invocation.redactor else accepted


def redacted_tests(accepted: Accepted, redactor: Redactor) -> Accepted:
    prompt = accepted.system_prompt and redactor.text(accepted.system_prompt)
    tests = tuple(_redacted_test(test, redactor) for test in accepted.tests)
    return accepted.model_copy(update={"system_prompt": prompt, "tests": tests})


def with_values(accepted: Accepted, today: Iterable[Item], placeholders: Sequence[str]) -> Accepted:
    """With today's item for each that differs from it only where it has one of these.

    Where less is redacted than before, no model is taught to read or write them any more.
    """
    twins: dict[int, list[Item]] = {}
    for item in today:
        twins.setdefault(item.origin, []).append(item)
    gap = re.compile("|".join(f'"?{re.escape(each)}"?' for each in placeholders))

    def filled(item: Item) -> Item:
        pieces = gap.split(_written(item))
        fitting = (each for each in twins.get(item.origin, ()) if _fits(_written(each), pieces))
        if len(pieces) == 1 or (twin := next(fitting, None)) is None:
            return item
        return twin.model_copy(update={"task": item.task})

    tests = (
        test.with_items(map(filled, test.items)) if test.items else test for test in accepted.tests
    )
    return accepted.model_copy(update={"tests": tuple(tests)})


def _redacted(item: Item, redactor: Redactor, counts: Counter[str] | None) -> Item:
    turns = [redactor.turn(each, counts) for each in (*item.messages, item.reply) if each]
    tools = tuple(redactor.turn(each, counts) for each in item.tools)
    text = "" if turns else redactor.text(item.text, counts)
    new = item_of(item.task, item.id, Row(item.id, "text", tools=tools, text=text), turns)
    changes: dict[str, object] = {"slices": item.slices and redactor.value(item.slices, counts)}
    if new.content != item.content:
        names = ("prompt", "text", "reference", "messages", "tools", "reply")
        changes |= {name: getattr(new, name) for name in names} | {"unredacted": item.as_written}
    return item.model_copy(update=changes)


def _redacted_test(test: TestSet, redactor: Redactor) -> TestSet:
    if test.task.source == "harness":
        return test
    items, marking = redacted_items(test.items, redactor), test.marking
    if (
        marking.rubric
        and (rubric := Redactor.of_kinds(redactor.redaction.kinds).text(marking.rubric))
        != marking.rubric
    ):
        marking = marking.model_copy(update={"rubric": rubric, "metric_sha256": hash_text(rubric)})
    if (tuple(items), marking) == (test.items, test.marking):
        return test
    # The gate's statistics take the items to be independent.
    distinct = {item.content: item for item in reversed(items)}
    return test.model_copy(update={"marking": marking}).with_items(reversed(distinct.values()))


def _written(item: Item) -> str:
    """JSON within a text has its quotes escaped, and a number that was replaced gains some."""
    parts = [item.messages, item.tools, item.reply or item.text]
    return json.dumps(parts, ensure_ascii=False).replace("\\", "")


def _fits(text: str, pieces: Sequence[str]) -> bool:
    """Whether the text is these pieces, with anything between them."""
    at = len(pieces[0])
    for piece in pieces[1:-1]:
        if (at := text.find(piece, at)) < 0:
            return False
        at += len(piece)
    return text.startswith(pieces[0]) and text[at:].endswith(pieces[-1])
