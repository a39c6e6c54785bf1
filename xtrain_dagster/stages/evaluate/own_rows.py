"""The recipe's own rows, with its feedback and without the rest of `data.mix`."""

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

    def groups(self, *splits: Split, main_only: bool = False) -> Iterator[pa.Table]:
        """`main_only` leaves out the feedback in `data.mix`."""
        parts = read_parts(self.source_rows)
        own = joined(
            table
            for part, table in parts.items()
            if (part.source == "data" if main_only else part.role == "own")
        )
        ids = own["id"].combine_chunks()
        for split in splits:
            for group in read_groups(self.dataset_shards, split):
                if (kept := group.filter(pc.is_in(group["id"], ids))).num_rows:
                    yield kept
