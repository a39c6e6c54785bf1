"""What people have said of answers. Each entry holds its prompt, so it outlasts the capture."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

from xtrain_dagster.base.errors import StageError
from xtrain_dagster.base.home import Home
from xtrain_dagster.base.record import Record
from xtrain_dagster.traffic.database import Database

FORMAT = 1
FILE = "feedback.sqlite"
TABLES = """
CREATE TABLE IF NOT EXISTS feedback (
    number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT, at REAL, checksum INTEGER, record TEXT
);
CREATE INDEX IF NOT EXISTS by_id ON feedback (id);
CREATE INDEX IF NOT EXISTS by_time ON feedback (at);
CREATE TABLE IF NOT EXISTS repeats (id TEXT PRIMARY KEY, at REAL);
"""
INSERT = "INSERT INTO feedback VALUES (NULL, ?, ?, ?, ?)"
PAGE_ROWS = 1000


class Feedback(Record):
    """It has a `correction` or a `rating`. Its texts are redacted where the recipe says so."""

    id: str
    """Of the answer that it is about. The latest entry with an id is the one that counts."""
    at: datetime
    origin: Literal["server", "review", "predictions"]
    release: int | None = None
    messages: tuple[dict[str, Any], ...]
    has_default_system: bool = False
    """Its first turn is the system prompt that the release gives to a request without one."""
    tools: tuple[dict[str, Any], ...] = ()
    answer: dict[str, Any] | None = None
    """The assistant's turn that was judged. None where it is no longer known."""
    is_whole: bool = True
    """False where `answer` was cut short. It is then neither a row nor one side of a pair."""
    correction: dict[str, Any] | None = None
    """The turn that should have come."""
    rating: bool | None = None
    """Whether `answer` was right."""
    row: str | None = None
    """Where `answer` is that of a row of the data, and not a model's: that row's id."""


class Logged(NamedTuple):
    number: int
    id: str
    at: float
    record: bytes
    """A `Feedback` as JSON. It is empty once that has been erased."""

    def read(self) -> Feedback:
        return Feedback.model_validate_json(self.record)


class FeedbackLog:
    """Entries are numbered from 1 as they come. An erased one keeps its number, id and time."""

    def __init__(self, home: Home, recipe: str) -> None:
        self.database = Database(home.traffic / recipe / FILE, TABLES, FORMAT)

    def add(self, entries: Iterable[Feedback]) -> None:
        """All or none of them are on disk when it returns."""
        rows = [*map(_columns, entries)]
        with self.database.transaction(create=True) as connection:
            connection.executemany(INSERT, rows)

    def add_if_new(self, entry: Feedback) -> bool:
        """False if the latest entry with its id says the same, or another has arrived since."""
        query = "SELECT record, at FROM feedback WHERE id = ? ORDER BY number DESC LIMIT 1"
        with self.database.transaction(create=True) as connection:
            connection.execute("BEGIN IMMEDIATE")
            record, at = connection.execute(query, (entry.id,)).fetchone() or (None, 0)
            repeats = connection.execute("SELECT at FROM repeats WHERE id = ?", (entry.id,))
            times, arrived = (at, *(each for (each,) in repeats)), entry.at.timestamp()
            # A time that is yet to come is from a clock that was ahead.
            if any(arrived < each <= datetime.now(UTC).timestamp() for each in times):
                return False
            latest = Feedback.model_validate_json(record) if record else None
            if latest and (latest.correction, latest.rating) == (entry.correction, entry.rating):
                connection.execute("REPLACE INTO repeats VALUES (?, ?)", (entry.id, arrived))
                return False
            connection.execute(INSERT, _columns(entry))
        return True

    def latest(self, answer_id: str) -> Feedback | None:
        query = "SELECT max(number) FROM feedback WHERE id = ?"
        if not (number := self._number(query, answer_id)):
            return None
        (found,) = self.logged(number - 1, number)
        return found.read() if found.record else None

    def last(self) -> int:
        """The number of the newest entry, or 0."""
        return self._number("SELECT seq FROM sqlite_sequence WHERE name = 'feedback'")

    def count_before(self, time: float) -> int:
        return self._number("SELECT count(*) FROM feedback WHERE at < ?", time)

    def entries(self, after: int = 0) -> Iterator[tuple[int, Feedback]]:
        """Oldest first, with their numbers."""
        return ((each.number, each.read()) for each in self.logged(after) if each.record)

    def logged(self, after: int = 0, last: int | None = None) -> Iterator[Logged]:
        """Erased ones too. One that is missing or altered is an error. No server waits for it."""
        query = (
            "SELECT number, id, at, CAST(coalesce(record, '') AS BLOB), checksum FROM feedback "
            "WHERE number > ? AND number <= ? ORDER BY number"
        )
        last = self.last() if last is None else last
        for start in range(after, last, PAGE_ROWS):
            end = min(start + PAGE_ROWS, last)
            with self.database.transaction() as connection:
                page = {row[0]: row for row in connection.execute(query, (start, end))}
            for number in range(start + 1, end + 1):
                row = page.get(number)
                if row is None or zlib.crc32(row[3]) != row[4]:
                    raise StageError(
                        f"{self.database.path} is damaged at entry {number:,}. Feedback has no "
                        "other copy: restore the file from a backup."
                    )
                yield Logged(*row[:4])

    def erase(self, ids: Iterable[str]) -> None:
        """Every entry with one of these ids."""
        with self.database.transaction() as connection:
            query = "UPDATE feedback SET record = NULL, checksum = 0 WHERE id = ?"
            connection.executemany(query, [(each,) for each in ids])
        self.database.leave_no_old_bytes()

    def rewrite(self, change: Callable[[Feedback], Feedback]) -> int:
        """In place, under the same numbers. Gives how many entries changed."""
        pairs = ((number, old, change(old)) for number, old in self.entries())
        rows = [(*_columns(new)[2:], number) for number, old, new in pairs if new != old]
        with self.database.transaction() as connection:
            query = (
                "UPDATE feedback SET checksum = ?, record = ? WHERE number = ? AND record NOTNULL"
            )
            connection.executemany(query, rows)
        self.database.leave_no_old_bytes()
        return len(rows)

    def _number(self, query: str, *values: object) -> int:
        with self.database.transaction() as connection:
            found = connection.execute(query, values).fetchone()
        return int((found and found[0]) or 0)


def _columns(entry: Feedback) -> tuple[str, float, int, str]:
    record = entry.model_dump_json()
    return entry.id, entry.at.timestamp(), zlib.crc32(record.encode()), record
