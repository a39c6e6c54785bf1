"""The replies that have been paid for, by a hash of their request. No prompt is kept."""

import json
import sqlite3
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from xtrain_dagster.base.errors import StageError, TransientError
from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.base.home import Home
from xtrain_dagster.base.record import require_format
from xtrain_dagster.stages.asking.label_sets import LabelSet
from xtrain_dagster.stages.asking.request import Reply, Request
from xtrain_dagster.store.store import Store

REPLIES = "replies"
"""The store's folder for them. It is no cache: only erasure takes anything from it."""
FORMAT = 1
LOCKED_SECONDS = 120
SAMPLE = 1000
"""The latest replies by which new ones are estimated."""
TABLES = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS replies (
    key TEXT PRIMARY KEY, form, run, allowance, size,
    text, failure, prompt_tokens, completion_tokens, seconds, is_counted, cause
);
CREATE TABLE IF NOT EXISTS about (key TEXT, id TEXT, PRIMARY KEY (key, id)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS spending (run, field, requests, cost, PRIMARY KEY (run, field));
CREATE TABLE IF NOT EXISTS label_sets (form TEXT PRIMARY KEY, model, hashes, has_examples);
PRAGMA user_version = {FORMAT};
COMMIT;
"""


@dataclass(frozen=True)
class KeyedRequest:
    request: Request
    key: str
    form: str
    """A hash of the model and of what its reply is held to. Such replies are of like length."""
    allowance: int
    """The most tokens of its reply."""
    model: str

    @classmethod
    def of(cls, request: Request, model: str, max_tokens: int) -> "KeyedRequest":
        if request.label_set:
            hashes = sorted(request.label_set.hashes.values())
            form = hash_value([model, hashes, bool(request.examples)])[:16]
        else:
            # As text, since the order of a schema's keys is the order of the answer's.
            schema = None if request.schema is None else json.dumps(dict(request.schema))
            form = hash_value([model, sorted(request.labels), schema])
        allowance = min(request.max_tokens or max_tokens, max_tokens)
        return cls(request, _key(request, form), form[:16], allowance, model)


@dataclass(frozen=True)
class EarlierSet:
    """Labels that the same model was once offered, as they compare with a request's."""

    form: str
    holds: bool
    lacking: tuple[str, ...]


class StoredReplies:
    """For many threads and processes. It has no write-ahead log, which NFS cannot share."""

    def __init__(
        self, store: Store, run: str = "", *, create: bool = True, retry_failed: bool = False
    ) -> None:
        self.path, self.run, self.retry_failed = replies_file(store), run, retry_failed
        self._lock = threading.Lock()
        self._unsaved: deque[tuple[KeyedRequest, Reply]] = deque()
        self._sets: dict[tuple[str, LabelSet], list[EarlierSet]] = {}
        if create:
            self.path.parent.mkdir(parents=True, exist_ok=True)
        name = self.path if create or self.path.exists() else ":memory:"
        self._database = sqlite3.connect(name, timeout=LOCKED_SECONDS, check_same_thread=False)
        with self.transaction() as database:
            (version,) = database.execute("PRAGMA user_version").fetchone()
            require_format(version, FORMAT, self.path)
            database.execute("PRAGMA secure_delete = ON")
            if not version:
                database.executescript(TABLES)

    def close(self) -> None:
        with self._lock:
            self._database.close()

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock, self._database:
                yield self._database
        except sqlite3.DatabaseError as error:
            name = getattr(error, "sqlite_errorname", "")
            if name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
                raise StageError(
                    f"The stored replies in {self.path} are damaged: {error}. Restore the file "
                    "from a backup. Or delete it, and every request is paid for again."
                ) from None
            if name.startswith("SQLITE_BUSY"):
                message = f"Another process keeps {self.path} locked. Try again later."
                raise TransientError(message) from None
            raise

    def find(self, keyed: KeyedRequest) -> Reply | None:
        if not (labels := keyed.request.label_set):
            return self._under(keyed.key, keyed)
        failed = None
        for each in (EarlierSet(keyed.form, True, ()), *self._earlier_sets(keyed)):
            if each.holds and (reply := self._under(_key(keyed.request, each.form), keyed)):
                if reply.failure:
                    failed = failed or reply
                elif label := labels.spelling(reply.text):
                    return replace(reply, text=label, not_offered=each.lacking)
        return failed

    def was_answered_otherwise(self, keyed: KeyedRequest) -> bool:
        """With other labels, or with no examples."""
        keys = (_key(keyed.request, each.form) for each in self._earlier_sets(keyed))
        return any(self._under(key, keyed) for key in keys)

    def _earlier_sets(self, keyed: KeyedRequest) -> list[EarlierSet]:
        """The newest first."""
        if not (labels := keyed.request.label_set):
            return []
        if (keyed.form, labels) not in self._sets:
            query = (
                "SELECT form, hashes, has_examples FROM label_sets WHERE model = ? AND form != ? "
                "ORDER BY rowid DESC"
            )
            with self.transaction() as database:
                rows = database.execute(query, (keyed.model, keyed.form)).fetchall()
            sets = []
            for form, hashes, has_examples in rows:
                offered = {*hashes.split()}
                was_shown = has_examples or not keyed.request.examples
                holds = was_shown and labels.is_covered_by(offered)
                sets.append(EarlierSet(form, holds, labels.lacking(offered)))
            self._sets[keyed.form, labels] = sets
        return self._sets[keyed.form, labels]

    def _under(self, key: str, keyed: KeyedRequest) -> Reply | None:
        """A failure counts for as long as asking again would be asking the same."""
        query = (
            "SELECT run, allowance, size, text, failure, prompt_tokens, completion_tokens, "
            "seconds, is_counted, cause FROM replies WHERE key = ?"
        )
        with self.transaction() as database:
            rows = database.execute(query, (key,)).fetchall()
        if not rows:
            return None
        run, allowance, size, text, failure, prompt, completion, seconds, counted, cause = rows[0]
        if failure and self.retry_failed and run != self.run:
            return None
        if failure == "cut off" and keyed.allowance > allowance:
            return None
        if failure == "too long" and (keyed.allowance < allowance or keyed.request.size < size):
            return None
        return Reply(text, failure, prompt, completion, seconds, False, bool(counted), cause)

    def save(self, keyed: KeyedRequest, reply: Reply) -> Reply:
        """Gives it as it now is on the disk. Threads that wait together share one commit."""
        statement = (
            "REPLACE INTO replies SELECT ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ? "
            "WHERE NOT EXISTS (SELECT 1 FROM replies WHERE key = ?1 AND failure IS NULL)"
        )
        self._unsaved.append((keyed, saved := reply))
        with self.transaction() as database:
            while self._unsaved:
                keyed, reply = self._unsaved.popleft()
                asked = (keyed.key, keyed.form, self.run, keyed.allowance, keyed.request.size)
                usage = (reply.prompt_tokens, reply.completion_tokens, reply.seconds)
                said = (reply.text, reply.failure, *usage, reply.is_counted, reply.cause)
                database.execute(statement, (*asked, *said))
                _link(database, [keyed])
        return saved

    def link(self, requests: Sequence[KeyedRequest]) -> None:
        """Notes the rows that these quote, which may be others than when they were first asked."""
        earlier = [
            (row, _key(keyed.request, each.form))
            for keyed in requests
            for each in self._earlier_sets(keyed)
            for row in keyed.request.about
        ]
        with self.transaction() as database:
            _link(database, requests)
            statement = "INSERT OR IGNORE INTO about SELECT key, ? FROM replies WHERE key = ?"
            database.executemany(statement, earlier)
            for keyed in {keyed.form: keyed for keyed in requests}.values():
                if labels := keyed.request.label_set:
                    hashes = " ".join(labels.hashes.values())
                    row = (keyed.form, keyed.model, hashes, bool(keyed.request.examples))
                    database.execute("INSERT OR IGNORE INTO label_sets VALUES (?, ?, ?, ?)", row)

    def reject(self, texts: Iterable[str], rows: Sequence[str], cause: str) -> None:
        """Makes failures of the replies with these texts, of this run or on these rows."""
        statement = (
            "UPDATE replies SET text = '', failure = 'refused', cause = ? "
            "WHERE text IN (SELECT value FROM json_each(?)) AND (run = ? OR key IN "
            "(SELECT key FROM about WHERE id IN (SELECT value FROM json_each(?))))"
        )
        with self.transaction() as database:
            database.execute(statement, (cause, json.dumps([*texts]), self.run, json.dumps(rows)))

    def usage(self, form: str) -> tuple[float, float] | None:
        """The prompt tokens for each byte and the tokens of a reply, in such requests so far."""
        query = (
            "SELECT total(prompt_tokens) / total(size), avg(completion_tokens) FROM (SELECT * "
            "FROM replies WHERE form = ? AND is_counted AND prompt_tokens ORDER BY rowid DESC "
            "LIMIT ?)"
        )
        with self.transaction() as database:
            per_byte, completion = database.execute(query, (form, SAMPLE)).fetchone()
        return None if completion is None else (per_byte, completion)


def replies_file(store: Store) -> Path:
    return store.root / REPLIES / "replies.sqlite"


def erase_replies(
    home: Home,
    rewrite: Callable[[Sequence[str], str], str | None],
    new_key: Callable[[str], str] = lambda key: key,
    *,
    dry_run: bool,
) -> list[Path]:
    """Returns the files that change, in which no old byte remains.

    `rewrite` takes a reply's row ids and its text. It returns the text to keep, or None to erase.
    One that is rewritten moves to its `new_key`.
    """
    query = (
        "SELECT key, text, (SELECT json_group_array(id) FROM about WHERE about.key = keys.key) "
        "FROM (SELECT key FROM replies UNION SELECT key FROM about) AS keys "
        "LEFT JOIN replies USING (key)"
    )
    with closing(StoredReplies(Store(home.store), create=False)) as replies:
        with replies.transaction() as database:
            changes = {}
            for key, text, ids in database.execute(query):
                if (kept := rewrite(json.loads(ids), text or "")) != (text or ""):
                    changes[key] = kept
            if dry_run or not changes:
                return [replies.path] if changes else []
            for key, kept in changes.items():
                if kept is None:
                    database.execute("DELETE FROM replies WHERE key = ?", (key,))
                    database.execute("DELETE FROM about WHERE key = ?", (key,))
                else:
                    database.execute("UPDATE replies SET text = ? WHERE key = ?", (kept, key))
                    for table in ("replies", "about"):
                        statement = f"UPDATE OR REPLACE {table} SET key = ? WHERE key = ?"
                        database.execute(statement, (new_key(key), key))
        with replies.transaction() as database:
            database.execute("VACUUM")  # A page that was once split may hold a stale copy.
    return [replies.path]


def _key(request: Request, form: str) -> str:
    return hash_value([form, request.messages, request.tools, request.variant])


def _link(database: sqlite3.Connection, requests: Iterable[KeyedRequest]) -> None:
    pairs = ((keyed.key, row) for keyed in requests for row in keyed.request.about)
    database.executemany("INSERT OR IGNORE INTO about VALUES (?, ?)", pairs)
