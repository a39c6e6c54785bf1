"""`suspects.parquet` in `dataset_shards`: the rows whose label may be wrong, worst first."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from xtrain_dagster.stages.data.shards import FORMAT, Split, write_parquet

SUSPECTS_FILE = "suspects.parquet"
SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "file": pa.string(),
        "line": pa.int64(),
        "label": pa.string(),
        "likelier": pa.string(),
        "score": pa.float64(),
        "split": pa.string(),
    },
    metadata=FORMAT,
)


@dataclass(frozen=True)
class Suspect:
    id: str
    file: str
    line: int
    label: str
    likelier: str
    score: float
    """From 0 to 1: how strongly similar rows speak against `label`."""
    split: Split
    """The shards that hold the row."""


def write_suspects(folder: Path, suspects: Sequence[Suspect]) -> None:
    table = pa.Table.from_pylist([*map(asdict, suspects)], SCHEMA)
    write_parquet(folder / SUSPECTS_FILE, SCHEMA, [table])


def read_suspects(folder: Path) -> list[Suspect]:
    """There are none in the shards of a recipe without `data.labels`."""
    if not (path := folder / SUSPECTS_FILE).exists():
        return []
    return [Suspect(**row) for row in pq.read_table(path).to_pylist()]
