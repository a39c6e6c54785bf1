"""What redaction changed in a file. It lies beside the parsed rows, and holds no text."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from xtrain_dagster.base.files import replacing
from xtrain_dagster.personal_data.redaction import PLACEHOLDERS
from xtrain_dagster.stages.data.excluded_hashes import Excluded, Exclusions
from xtrain_dagster.stages.data.redacting.counts import CHANGES

IDS = ("id", "former_id")
SCHEMA = pa.schema(
    {
        "line": pa.int64(),
        **dict.fromkeys(IDS, pa.string()),
        **dict.fromkeys(PLACEHOLDERS, pa.int64()),
    }
)


class Change(NamedTuple):
    line: int
    id: str
    former_id: str
    """The one that the row has without redaction."""
    counts: Mapping[str, int]


def changes_batch(changes: Sequence[Change]) -> pa.RecordBatch:
    rows = [{**each._asdict(), **each.counts} for each in changes]
    return pa.RecordBatch.from_pylist(rows, SCHEMA)


def write_changes(parsed: Path, batches: Iterable[pa.RecordBatch]) -> None:
    with replacing(parsed.with_name(CHANGES)) as file:
        pq.write_table(pa.Table.from_batches(batches, SCHEMA), file)


def read_changes(parsed: Path) -> pa.Table:
    """Raises OSError or ArrowException."""
    return pq.ParquetFile(parsed.with_name(CHANGES)).read(use_threads=False)


def replaced_in(parsed: Path, taken: pa.Table) -> Counter[str]:
    """By kind, in those of the file's records that are `taken`, such as a sample."""
    changes = read_changes(parsed)
    changes = changes.filter(pc.is_in(changes["line"], taken["line"].combine_chunks()))
    return +Counter({kind: pc.sum(changes[kind]).as_py() or 0 for kind in PLACEHOLDERS})


def learn_both_ids(exclusions: Exclusions, parsed: Iterable[Path]) -> None:
    """A row that is excluded by either of its ids stays so with redaction on and off."""
    entries, found = exclusions.by_id(), defaultdict(set)
    known = pa.array([*entries], pa.string())
    for changes in map(read_changes, parsed):
        for column in IDS:
            for row in changes.select(IDS).filter(pc.is_in(changes[column], known)).to_pylist():
                found[entries[row[column]]].update(row.values())
    for entry, ids in found.items():
        exclusions.learn(entry, Excluded(ids=frozenset(ids)))
