"""Rows whose label a person has judged in a review."""

from collections.abc import Sequence
from typing import NamedTuple

from xtrain_dagster.base.home import Home
from xtrain_dagster.stages.data.row import Message
from xtrain_dagster.stages.data.wording import fingerprint, joined_text, said
from xtrain_dagster.traffic.feedback import Feedback, FeedbackLog


class Judged(NamedTuple):
    label: int
    """A hash of the prompt and the label. It holds when a new system prompt changes the id."""
    is_right: bool


def judged_rows(home: Home, recipe: str) -> dict[str, Judged]:
    """By id. A label that was called wrong is open again once a correction has put it back."""
    query = (
        "SELECT record FROM feedback WHERE json_extract(record, '$.row') NOTNULL ORDER BY number"
    )
    with FeedbackLog(home, recipe).database.transaction() as connection:
        entries = [Feedback.model_validate_json(text) for (text,) in connection.execute(query)]
    latest, given_later = dict[str, Judged | None](), set[int]()
    for each in reversed(entries):
        judged = Judged(label_hash(each.messages, each.answer), bool(each.rating))
        is_open = not judged.is_right and judged.label in given_later
        latest.setdefault(each.row or "", None if is_open else judged)
        if each.correction:
            given_later.add(label_hash(each.messages, each.correction))
    return {row: judged for row, judged in sorted(latest.items()) if row and judged}


def confirmed_rows(home: Home, recipe: str) -> dict[str, int]:
    return {row: each.label for row, each in judged_rows(home, recipe).items() if each.is_right}


def label_hash(messages: Sequence[Message], answer: Message | None) -> int:
    return labelled_hash(joined_text(messages), said(answer) if answer else "")


def labelled_hash(prompt: str, answer: str) -> int:
    return fingerprint(f"{prompt}\n{answer.strip()}")
