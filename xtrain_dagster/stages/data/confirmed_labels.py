"""Rows whose label a person has confirmed in a review."""

from xtrain_dagster.base.home import Home
from xtrain_dagster.stages.data.wording import fingerprint, joined_text, said
from xtrain_dagster.traffic.feedback import Feedback, FeedbackLog


def confirmed_rows(home: Home, recipe: str) -> dict[str, int]:
    """The id of each, with a hash that holds when a new system prompt gives it another id."""
    query = (
        "SELECT record FROM feedback WHERE json_extract(record, '$.row') NOTNULL ORDER BY number"
    )
    with FeedbackLog(home, recipe).database.transaction() as connection:
        entries = [Feedback.model_validate_json(text) for (text,) in connection.execute(query)]
    latest = {each.row: each for each in entries if each.row}
    return {
        row: labelled_hash(joined_text(each.messages), said(each.answer) if each.answer else "")
        for row, each in sorted(latest.items())
        if each.rating
    }


def labelled_hash(prompt: str, answer: str) -> int:
    return fingerprint(f"{prompt}\n{answer.strip()}")
