"""An SQLite file that several processes write, with no write-ahead log: NFS cannot share one."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from xtrain_dagster.base.errors import StageError, TransientError
from xtrain_dagster.base.record import require_format

LOCKED_SECONDS = 30
PASSING_FAULTS = ("SQLITE_BUSY", "SQLITE_FULL", "SQLITE_IOERR")
DAMAGE = ("SQLITE_CORRUPT", "SQLITE_NOTADB")


class DamagedError(StageError):
    """SQLite cannot make sense of the file."""


@dataclass(frozen=True)
class Database:
    path: Path
    tables: str
    """Statements that create what is not there yet."""
    format: int

    @contextmanager
    def transaction(self, *, create: bool = False) -> Iterator[sqlite3.Connection]:
        """What it wrote is on disk when it ends. Without `create`, a missing file is empty."""
        try:
            if create:
                self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            name = self.path if create or self.path.exists() else ":memory:"
            with closing(sqlite3.connect(name, timeout=LOCKED_SECONDS)) as connection:
                self._prepare(connection)
                with connection:
                    yield connection
        except (sqlite3.DatabaseError, OSError) as error:
            name = getattr(error, "sqlite_errorname", "")
            if name.startswith(DAMAGE):
                raise DamagedError(f"{self.path} is damaged: {error}.") from None
            passes = isinstance(error, OSError) or name.startswith(PASSING_FAULTS)
            raise (TransientError if passes else StageError)(f"{self.path}: {error}.") from None

    def leave_no_old_bytes(self) -> None:
        """SQLite zeroes what it deletes, but not the copies left by moving a row between pages."""
        with self.transaction() as connection:
            connection.execute("VACUUM")

    def _prepare(self, connection: sqlite3.Connection) -> None:
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        require_format(version, self.format, self.path)
        connection.execute("PRAGMA secure_delete = ON")
        connection.execute("PRAGMA synchronous = EXTRA")  # It also syncs the journal's removal.
        if not version:
            connection.execute("PRAGMA auto_vacuum = FULL")  # What is deleted frees the disk.
            connection.executescript(
                f"BEGIN IMMEDIATE; {self.tables} PRAGMA user_version = {self.format}; COMMIT;"
            )
