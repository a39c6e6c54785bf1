"""What an entry of feedback says beyond its row. `source_rows` has it in the column `found`."""

import json
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.stages.data.row import Row
from xtrain_dagster.stages.data.wording import system_text

REJECTED, UNPAIRED, AGED_OUT = "rejected", "unpaired", "aged_out"
"""The reasons for which an entry that is sound gives no row."""
UNLISTED = "unlisted"


class Verdict(NamedTuple):
    """On the record's `answer`, to its `prompt`."""

    kind: Literal["corrected", "approved", "rejected"]
    context: str
    """As `context_of` gives it."""
    wrong: int | None = None
    """A hash of the answer that was called wrong."""
    row: str | None = None
    """The id of the row of the data that was judged, if it was no model's answer."""
    at: float = 0
    """When it was given."""
    words: int | None = None
    """`words_hash` of the wrong answer, if the correction has other words."""

    def as_text(self) -> str:
        return json.dumps(self)


def read_verdict(found: str | None) -> Verdict | None:
    return Verdict(*json.loads(found)) if found and found.startswith("[") else None


def has_verdict(table: pa.Table) -> NDArray[np.bool_]:
    return np.asarray(pc.starts_with(table["found"], "[").fill_null(False), bool)


def context_of(row: Row) -> str:
    """A hash of what a prompt's hash leaves out: the system prompt and the tools."""
    return hash_value([system_text(row), row.tools])[:16]


def is_latest(log: pa.Table) -> NDArray[np.bool_]:
    """Of one source's entries, those that no later one with the same id replaces."""
    newest = log.group_by("key").aggregate([("line", "max")])["line_max"]
    return np.asarray(pc.is_in(log["line"], newest), bool)


def taken_back(log: pa.Table) -> pa.Table:
    """The entries of each id whose latest is a bad rating."""
    latest = log.select(["key", "found"]).filter(is_latest(log)).to_pydict()
    verdicts = zip(latest["key"], map(read_verdict, latest["found"]), strict=True)
    given = [key for key, verdict in verdicts if verdict and verdict.kind != "rejected"]
    return log.filter(pc.invert(pc.is_in(log["key"], pa.array(given, pa.int64()))))


def aged_out_rows(table: pa.Table) -> set[str]:
    """The ids of the rows that feedback gave before it left `window_days`."""
    ids = table["id"].filter(pc.equal(table["reason"], AGED_OUT))
    return set(ids.drop_null().to_pylist())
