"""What the user is told of a file that is set aside."""

from collections.abc import Iterable, Mapping
from datetime import datetime

from xtrain_dagster.base.numbers import first_few
from xtrain_dagster.base.record import Record
from xtrain_dagster.stages.data.quarantine.record import Cause, LeftOut, SetAside


class QuarantinedFile(Record):
    """As `xtrain run --json` and `xtrain status --json` give it."""

    id: str
    file: str
    rows: int | None
    """None for a file that cannot be read."""
    since: datetime
    cause: Cause
    reason: str
    """Erasure looks through a field of this name."""
    way_out: str

    @property
    def headline(self) -> str:
        return f"{self.file} ({self.rows:,} rows)" if self.rows else self.file

    def sentence(self) -> str:
        since = f"{self.since:%Y-%m-%d %H:%M} UTC"
        return f"Set aside since {since}: {self.headline}. {self.reason} {self.way_out}"


def described(
    left_out: Iterable[LeftOut], entries: Mapping[str, SetAside], recipe: str
) -> list[QuarantinedFile]:
    return [
        QuarantinedFile(
            id=entry.id,
            file=each.file,
            rows=None if entry.cause == "unreadable" else each.rows,
            since=entry.since,
            cause=entry.cause,
            reason=entry.text,
            way_out=way_out(entry.cause, recipe),
        )
        for each in left_out
        if (entry := entries.get(each.entry))
    ]


def still_out(files: Iterable[QuarantinedFile]) -> list[str]:
    """One line, unless there are none."""
    headlines = [each.headline for each in files]
    return [f"Still set aside: {first_few(headlines)}."] if headlines else []


def way_out(cause: Cause, recipe: str) -> str:
    return {
        "finding": "Mend it or, if it is right as it is, let it in once no finding stops the run: "
        f"xtrain run {recipe} --accept-data",
        "refused": "Mend or remove those rows: --accept-data cannot let in what a stage refuses.",
        "invalid": "Mend or remove those rows: --accept-data cannot let in invalid ones.",
        "unreadable": "Each run tries it again: --accept-data cannot let in what cannot be read.",
        "empty": "Fill or remove it.",
    }[cause]
