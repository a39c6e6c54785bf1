"""File hashes, remembered for as long as a file's size, times and inode stay the same."""

import os
import sqlite3
import time
from contextlib import closing
from pathlib import Path

from xtrain_dagster.base.hashing import hash_file

# A file this young can change again within one tick of the file system's clock.
TRUSTED_AFTER_SECONDS = 2


def cached_digests(paths: list[Path], database: Path) -> list[str]:
    try:
        return _digests(paths, database)
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorname.startswith(("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN")):
            return [*map(hash_file, paths)]  # A full disk can still be read.
        if error.sqlite_errorname not in ("SQLITE_CORRUPT", "SQLITE_NOTADB"):
            raise
        database.unlink(missing_ok=True)
        return _digests(paths, database)


def _digests(paths: list[Path], database: Path) -> list[str]:
    digests, learned = [], []
    with closing(sqlite3.connect(database, timeout=60)) as known:
        known.execute("CREATE TABLE IF NOT EXISTS files (path PRIMARY KEY, stamp, sha256)")
        for path in paths:
            stat, name = path.stat(), os.fsencode(path.absolute())
            stamp = f"{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}:{stat.st_ino}"
            settled = time.time() - stat.st_ctime > TRUSTED_AFTER_SECONDS
            query = "SELECT sha256 FROM files WHERE path = ? AND stamp = ?"
            rows = known.execute(query, (name, stamp)).fetchall()
            digests.append(rows[0][0] if rows else hash_file(path))
            if settled and not rows:
                learned.append((name, stamp, digests[-1]))
        with known:
            known.executemany("REPLACE INTO files VALUES (?, ?, ?)", learned)
    return digests
