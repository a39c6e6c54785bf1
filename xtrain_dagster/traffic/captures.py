"""The requests that `xtrain serve` has answered, until they expire."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from itertools import islice
from typing import Any, TypeVar

from xtrain_dagster.base.errors import StageError, is_disk_full
from xtrain_dagster.base.home import Home
from xtrain_dagster.base.record import Record
from xtrain_dagster.traffic.database import DamagedError, Database
from xtrain_dagster.traffic.shadow_files import ShadowFiles

FORMAT = 1
TABLES = """
CREATE TABLE IF NOT EXISTS captures (
    number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT, choice INTEGER, at REAL, release INTEGER,
    record TEXT, UNIQUE (id, choice)
);
CREATE INDEX IF NOT EXISTS by_time ON captures (at);
"""
PAGE_ROWS = 1000
MOST_REBUILT_BYTES = 32 << 20
"""A larger file is too slow to rebuild. A stray copy there goes with the captures next to it."""
NO_JOURNAL = ("SQLITE_FULL", "SQLITE_IOERR_WRITE", "SQLITE_CANTOPEN")
"""What SQLite says of a full disk, a quota that is used up, and a disk with no inode left."""

T = TypeVar("T")
Columns = tuple[str, int, float, int, str]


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

    def columns(self) -> Columns:
        """Raises ValueError for what JSON cannot hold."""
        return self.id, self.choice, self.at.timestamp(), self.release, self.model_dump_json()


def answer_id(completion: str, choice: int) -> str:
    """The id under which feedback on that choice is kept."""
    return f"{completion}#{choice}" if choice else completion


class Captures:
    def __init__(self, home: Home, recipe: str) -> None:
        self.database = Database(home.traffic / recipe / "captures.sqlite", TABLES, FORMAT)
        self._others = ShadowFiles(home, recipe)

    def add(self, captures: Iterable[Capture]) -> None:
        self.insert([each.columns() for each in captures])

    def insert(self, rows: Iterable[Columns]) -> None:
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
        """A page at a time, so that no server waits, and fewer where the journal has no room."""
        total, rows = 0, PAGE_ROWS
        while True:
            try:
                count = self._delete(before, rows)
            except StageError as error:
                if (
                    rows == 1
                    or getattr(error.__context__, "sqlite_errorname", "") not in NO_JOURNAL
                ):
                    raise
                rows //= 2
                continue
            total += count
            if count < rows:
                break
            rows = min(2 * rows, PAGE_ROWS)
        with suppress(StageError, OSError):  # It needs room.
            if total and self.database.path.stat().st_size <= MOST_REBUILT_BYTES:
                self.database.leave_no_old_bytes()
        return total

    def _delete(self, before: datetime, rows: int) -> int:
        query = (
            "DELETE FROM captures WHERE number IN "
            "(SELECT number FROM captures WHERE at < ? LIMIT ?)"
        )
        with self.database.transaction() as connection:
            if rows == 1:  # It needs no room at all, but a kill meanwhile may damage the file.
                connection.execute("PRAGMA journal_mode = MEMORY")
            return connection.execute(query, (before.timestamp(), rows)).rowcount

    def despite_damage(self, work: Callable[[], T], say: Callable[[str], None]) -> T:
        """If the file is damaged, it is set aside, and the work is done again without it."""
        inode = self._inode()
        try:
            return work()
        except DamagedError as error:
            with suppress(FileNotFoundError):
                if self._inode() == inode:  # Or another process has set it aside.
                    say(f"{error} {self._set_aside()}")
        return work()

    def _inode(self) -> int | None:
        with suppress(FileNotFoundError):
            return self.database.path.stat().st_ino
        return None

    def _set_aside(self) -> str:
        """Among the files that expire and are erased whole. No capture is newer than the file."""
        path = self.database.path
        written = datetime.fromtimestamp(path.stat().st_mtime, UTC)
        aside = self._others.path(written, "damaged.sqlite")
        try:
            aside.parent.mkdir(exist_ok=True)
            path.rename(aside)
        except OSError as error:
            if not is_disk_full(error):
                raise
            path.unlink()
            return "It has been removed."
        return f"It has been moved to {aside}, until it expires."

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
        self.database.leave_no_old_bytes()
        return count

    def remove(self, captures: Iterable[Capture]) -> None:
        names = [(each.id, each.choice) for each in captures]
        with self.database.transaction() as connection:
            connection.executemany("DELETE FROM captures WHERE id = ? AND choice = ?", names)
