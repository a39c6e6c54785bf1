"""What a prediction is asked for, and how it went."""

from collections.abc import Iterable
from pathlib import Path
from typing import Self

from xtrain_dagster.base.record import Record
from xtrain_dagster.pipeline.predict.journal import Answer


class Request(Record):
    path: str
    """A file, folder or glob: absolute, or a bucket's URL."""
    output: Path
    release: int | None = None
    input_column: str | None = None
    split: str | None = None
    max_new_tokens: int | None = None
    path_field: str = "FILE"
    column_field: str = "--input COLUMN"
    """These two are what messages call `path` and `input_column`."""


class Predicted(Record):
    output: Path
    release: int
    rows: int
    failed: int
    """The rows that have an `error`."""
    first_error: str | None
    resumed: int
    """The rows that an interrupted run had answered."""
    notices: tuple[str, ...]

    @classmethod
    def of(
        cls, answers: Iterable[Answer], release: int, output: Path, resumed: int, notices: list[str]
    ) -> Self:
        rows = failed = untransformed = 0
        first_error = None
        for answer in answers:
            rows += 1
            untransformed += answer.is_untransformed
            if answer.error:
                failed += 1
                first_error = first_error or f"row {rows:,}: {answer.error.rstrip('.')}"
        if untransformed:
            notices = [
                *notices,
                f"data.transform drops or cannot read {untransformed:,} of the rows. They were "
                "asked as they are written, as in the gate.",
            ]
        return cls(
            output=output,
            release=release,
            rows=rows,
            failed=failed,
            first_error=first_error,
            resumed=resumed,
            notices=tuple(notices),
        )

    def headline(self) -> str:
        answered = f"Release {self.release} answered {self.rows - self.failed:,} of {self.rows:,}"
        if not self.failed:
            return f"{answered} rows: {self.output}"
        return (
            f"{answered} rows: {self.output}\n"
            f"{self.failed:,} failed: see the column error. The first is {self.first_error}."
        )
