"""The requests that `xtrain serve` has answered, until they expire."""

from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from itertools import islice
from typing import Any

from xtrain_dagster.base.home import Home
from xtrain_dagster.base.record import Record
from xtrain_dagster.traffic.database import Database
from xtrain_dagster.traffic.feedback import leave_no_old_bytes

FORMAT = 1
TABLES = """
CREATE TABLE IF NOT EXISTS captures (
    number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT, choice INTEGER, at REAL, release INTEGER,
    record TEXT, UNIQUE (id, choice)
);
CREATE INDEX IF NOT EXISTS by_time ON captures (at);
"""
PAGE_ROWS = 1000


class Capture(Record):
    """One answer to one request."""

    id: str
    """As the client got it."""
    choice: int = 0
    at: datetime
    release: int
    route: str
    messages: tuple[dict[str, Any], ...]
    """As the model was asked: a row's turns, with the system prompt, and redacted."""
    has_own_system: bool = False
    """The client sent a system prompt, if only an empty one."""
    has_default_system: bool = False
    """The first turn is the release's system prompt, whoever put it there."""
    tools: tuple[dict[str, Any], ...] = ()
    is_chat: bool = True
    """False where the turns are not all that the model read: a raw prompt, or one with media."""
    answer: dict[str, Any]
    """An assistant's turn, as a row has it."""
    is_whole: bool = True
    """False where a limit, a fault or the client cut it short."""
    confidence: float | None = None
    seconds: float

    @property
    def answer_id(self) -> str:
        return answer_id(self.id, self.choice)


def answer_id(completion: str, choice: int) -> str:
    """The id under which feedback on that choice is kept."""
    return f"{completion}#{choice}" if choice else completion


class Captures:
    def __init__(self, home: Home, recipe: str) -> None:
        self.database = Database(home.traffic / recipe / "captures.sqlite", TABLES, FORMAT)

    def add(self, captures: Iterable[Capture]) -> None:
        rows = [
            (each.id, each.choice, each.at.timestamp(), each.release, each.model_dump_json())
            for each in captures
        ]
        with self.database.transaction(create=True) as connection:
            connection.executemany(
                "INSERT OR IGNORE INTO captures VALUES (NULL, ?, ?, ?, ?, ?)", rows
            )

    def find(self, completion: str, choice: int = 0) -> Capture | None:
        query = "SELECT record FROM captures WHERE id = ? AND choice = ?"
        with self.database.transaction() as connection:
            found = connection.execute(query, (completion, choice)).fetchone()
        return Capture.model_validate_json(found[0]) if found else None

    def newest_first(self, since: datetime | None = None) -> Iterator[Capture]:
        """Read a page at a time, so that no server waits for the reader."""
        query = (
            "SELECT number, record FROM captures WHERE number < ? AND at >= ? "
            "ORDER BY number DESC LIMIT ?"
        )
        below, start = 2**63 - 1, since.timestamp() if since else 0
        while True:
            with self.database.transaction() as connection:
                page = connection.execute(query, (below, start, PAGE_ROWS)).fetchall()
            if not page:
                return
            yield from (Capture.model_validate_json(record) for _, record in page)
            below = page[-1][0]

    def expire(self, before: datetime) -> int:
        """A page at a time, so that no server waits, and a nearly full disk holds the journal."""
        query = (
            "DELETE FROM captures WHERE number IN "
            "(SELECT number FROM captures WHERE at < ? LIMIT ?)"
        )
        total = 0
        while True:
            with self.database.transaction() as connection:
                count = connection.execute(query, (before.timestamp(), PAGE_ROWS)).rowcount
            total += count
            if count < PAGE_ROWS:
                return total

    def rewrite(self, change: Callable[[Capture], Capture]) -> int:
        """In place. Gives how many changed."""
        query, count = "UPDATE captures SET record = ? WHERE id = ? AND choice = ?", 0
        captures = self.newest_first()
        while page := [*islice(captures, PAGE_ROWS)]:
            changed = [new for old in page if (new := change(old)) != old]
            rows = [(each.model_dump_json(), each.id, each.choice) for each in changed]
            with self.database.transaction() as connection:
                connection.executemany(query, rows)
            count += len(rows)
        leave_no_old_bytes(self.database)
        return count

    def remove(self, captures: Iterable[Capture]) -> None:
        names = [(each.id, each.choice) for each in captures]
        with self.database.transaction() as connection:
            connection.executemany("DELETE FROM captures WHERE id = ? AND choice = ?", names)
