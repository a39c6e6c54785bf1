"""The recipe's own rows, without those of `data.mix`."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from xtrain_dagster.stages.data.parts import joined, read_parts
from xtrain_dagster.stages.data.shards import Split, read_groups


class OwnRows(NamedTuple):
    """The main source's rows that are kept, by the folders of the two stages that tell."""

    source_rows: Path
    dataset_shards: Path

    def groups(self, *splits: Split) -> Iterator[pa.Table]:
        parts = read_parts(self.source_rows)
        own = joined(table for part, table in parts.items() if part.role == "own")
        ids = own["id"].combine_chunks()
        for split in splits:
            for group in read_groups(self.dataset_shards, split):
                if (kept := group.filter(pc.is_in(group["id"], ids))).num_rows:
                    yield kept
