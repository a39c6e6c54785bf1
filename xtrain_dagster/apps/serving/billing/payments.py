"""The payments that have been taken. It outlasts the server, and servers on one home share it."""

import sqlite3
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.record import require_format

FORMAT = 1
TABLE = """CREATE TABLE IF NOT EXISTS payments (
    id TEXT PRIMARY KEY, at TEXT, model TEXT, network TEXT, status TEXT,
    payer TEXT, tokens INTEGER, units INTEGER, tx TEXT UNIQUE
)"""


class LedgerError(Exception):
    """The ledger could not be written."""

    def __init__(self, cause: sqlite3.Error, transaction: str | None) -> None:
        super().__init__(str(cause))
        self.transaction = transaction
        """None if the payment has not been sent for settlement."""


@dataclass(frozen=True)
class Payments:
    """A row is `held`, then `settling`, then `settled` or `refused`. Raises LedgerError."""

    path: Path

    def open(self) -> None:
        try:
            with closing(sqlite3.connect(self.path, timeout=30)) as database:
                (version,) = database.execute("PRAGMA user_version").fetchone()
                require_format(version, FORMAT, self.path)
                database.execute(TABLE)
                database.execute(f"PRAGMA user_version = {FORMAT}")
        except sqlite3.Error as error:
            raise UsageError(f"Cannot keep payments in {self.path}: {error}.") from None

    def hold(self, payment: str, model: str, network: str) -> bool:
        """False if it has been used, or is in use."""
        return self._change(
            "INSERT INTO payments (id, at, model, network, status) VALUES (?, ?, ?, ?, 'held')",
            (payment, datetime.now(UTC).isoformat(), model, network),
        )

    def release(self, payment: str) -> None:
        """One that was never sent for settlement may be used again."""
        self._change("DELETE FROM payments WHERE id = ? AND status = 'held'", (payment,))

    def settling(self, payment: str, payer: str | None, tokens: int, units: int) -> None:
        self._change(
            "UPDATE payments SET status = 'settling', payer = ?, tokens = ?, units = ? "
            "WHERE id = ?",
            (payer, tokens, units, payment),
        )

    def broadcast(self, payment: str, transaction: str) -> bool:
        """It is on its way to the chain. False if that transaction is another request's."""
        statement = "UPDATE payments SET tx = ? WHERE id = ?"
        return self._change(statement, (transaction, payment), transaction)

    def settled(self, payment: str, transaction: str) -> bool:
        """False if that transaction has paid for another request."""
        statement = "UPDATE payments SET status = 'settled', tx = ? WHERE id = ?"
        return self._change(statement, (transaction or None, payment), transaction)

    def refused(self, payment: str) -> None:
        self._change("UPDATE payments SET status = 'refused' WHERE id = ?", (payment,))

    def _change(
        self, statement: str, values: Sequence[object], transaction: str | None = None
    ) -> bool:
        try:
            with closing(sqlite3.connect(self.path, timeout=30)) as database, database:
                database.execute(statement, values)
        except sqlite3.IntegrityError:
            return False
        except sqlite3.Error as error:
            raise LedgerError(error, transaction) from error
        return True
