"""What people have said of answers. Each entry holds its prompt, so it outlasts the capture."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any, Literal

from xtrain_dagster.base.home import Home
from xtrain_dagster.base.record import Record
from xtrain_dagster.traffic.database import Database

FORMAT = 1
TABLES = """
CREATE TABLE IF NOT EXISTS feedback (
    number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT, at REAL, record TEXT
);
CREATE INDEX IF NOT EXISTS by_id ON feedback (id);
"""
PAGE_ROWS = 1000


class Feedback(Record):
    """It has a `correction` or a `rating`. Its texts are redacted where the recipe says so."""

    id: str
    """Of the answer that it is about. The latest entry with an id is the one that counts."""
    at: datetime
    origin: Literal["server", "review", "predictions"]
    release: int | None = None
    messages: tuple[dict[str, Any], ...]
    tools: tuple[dict[str, Any], ...] = ()
    answer: dict[str, Any] | None = None
    """The assistant's turn that was judged. None where it is no longer known."""
    correction: dict[str, Any] | None = None
    """The turn that should have come."""
    rating: bool | None = None
    """Whether `answer` was right."""
    row: str | None = None
    """Where `answer` is that of a row of the data, and not a model's: that row's id."""


class FeedbackLog:
    """Entries are numbered from 1 as they come, and only erasure takes one away."""

    def __init__(self, home: Home, recipe: str) -> None:
        self.database = Database(home.traffic / recipe / "feedback.sqlite", TABLES, FORMAT)

    def add(self, entries: Iterable[Feedback]) -> None:
        """All or none of them are on disk when it returns."""
        rows = [(each.id, each.at.timestamp(), each.model_dump_json()) for each in entries]
        with self.database.transaction(create=True) as connection:
            connection.executemany("INSERT INTO feedback VALUES (NULL, ?, ?, ?)", rows)

    def latest(self, answer_id: str) -> Feedback | None:
        query = "SELECT record FROM feedback WHERE id = ? ORDER BY number DESC LIMIT 1"
        with self.database.transaction() as connection:
            found = connection.execute(query, (answer_id,)).fetchone()
        return Feedback.model_validate_json(found[0]) if found else None

    def entries(self, after: int = 0) -> Iterator[tuple[int, Feedback]]:
        """Oldest first, with their numbers. No server waits for the reader."""
        query = "SELECT number, record FROM feedback WHERE number > ? ORDER BY number LIMIT ?"
        while True:
            with self.database.transaction() as connection:
                page = connection.execute(query, (after, PAGE_ROWS)).fetchall()
            if not page:
                return
            yield from ((number, Feedback.model_validate_json(record)) for number, record in page)
            after = page[-1][0]
