"""The figures of the three data stages."""

from collections.abc import Mapping

from pydantic import Field

from xtrain_dagster.base.record import Record
from xtrain_dagster.stages.data.quarantine.record import LeftOut
from xtrain_dagster.stages.data.row import Kind
from xtrain_dagster.store.entry import Metrics


class RowCounts(Metrics):
    rows_read: int
    rows_kept: int
    dropped: dict[str, int]
    """By reason."""


class SourceMetrics(RowCounts):
    files: int
    kind: Kind
    quarantined: tuple[LeftOut, ...] = Field(default=(), exclude_if=lambda out: not out)
    replaced: dict[str, int] | None = None
    """Under `data.redact`, the values that were replaced, by kind."""

    def headline(self) -> str:
        if self.replaced is None:
            return ""
        return f"{sum(self.replaced.values()):,} personal values replaced"


class WrittenCounts(Record):
    """Those of the rows that are model-written."""

    teacher: str
    train_rows: int
    eval_rows: int
    test_rows: int


class DatasetMetrics(RowCounts):
    train_rows: int
    eval_rows: int
    test_rows: int = 0
    """The stage's first version held out none."""
    conflicting_prompts: int
    written: WrittenCounts | None = None
    suspected_labels: int | None = None
    """The rows in `suspects.parquet`, where the recipe has `data.labels`."""

    def headline(self) -> str:
        kept = f"{self.rows_kept:,} of {self.rows_read:,} rows kept"
        if written := self.written:
            kept += (
                f", {written.train_rows + written.eval_rows + written.test_rows:,} model-written"
            )
        dropped = drops_text(self.dropped)
        return f"{kept} ({dropped})" if dropped else kept


class TokenMetrics(Metrics):
    kind: Kind
    train_rows: int
    eval_rows: int
    tokens: int
    longest: int
    truncated: int
    dropped: dict[str, int]


def drops_text(dropped: Mapping[str, int]) -> str:
    return ", ".join(f"{n:,} {why.replace('_', ' ')}" for why, n in dropped.items() if n)
