"""Every row that was read, and what has become of it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from xtrain_dagster.stages.data.arrow_files import Gather, Positions, numbers, spans
from xtrain_dagster.stages.data.parts import open_parts
from xtrain_dagster.stages.data.row import Row, load_row
from xtrain_dagster.stages.data.shards import FORMAT, rows_in
from xtrain_dagster.stages.data.verdicts import has_verdict

BATCH_ROWS = 4096
BATCH_BYTES = 4 << 20
MOST_FORMS = 3
DROPPED = pa.schema(
    {
        "id": pa.string(),
        "file": pa.string(),
        "line": pa.int64(),
        "reason": pa.string(),
        "detail": pa.string(),
        "duplicate_of": pa.string(),
        "similarity": pa.float64(),
    },
    metadata=FORMAT,
)


@dataclass(frozen=True, slots=True)
class Drop:
    reason: str
    detail: str | None = None
    twin: int | None = None
    """The position of the row that it repeats, or that replaces it."""
    similarity: float | None = None


class RowTable:
    """Rows go by their position in reading order. Their text stays on disk until asked for."""

    def __init__(self, folder: Path) -> None:
        self.parts, self.table = open_parts(folder)
        self.part_of = np.repeat(np.arange(len(self.parts)), [part.rows for part in self.parts])
        self.ids: list[str] = self.table["id"].to_pylist()
        self.lines = self.numbers("line")
        self.alive = np.array(self.table["reason"].is_null(), bool)
        self.sizes = np.asarray(pc.binary_length(self.table["row"]).fill_null(0))
        self.contents = Gather(self.table.select(["id", "row"]))
        gone = np.flatnonzero(~self.alive)
        causes = Gather(self.table.select(["reason", "detail"])).take(gone).to_pylist()
        self.drops = {at: Drop(**cause) for at, cause in zip(gone.tolist(), causes, strict=True)}

    def numbers(self, column: str) -> Positions:
        return numbers(self.table, column)

    @cached_property
    def origins(self) -> Positions:
        return origins_of(self.table)

    @cached_property
    def teachers(self) -> list[str | None]:
        """The model that wrote each row's answer, unless a person did."""
        return self.table["teacher"].to_pylist()

    @cached_property
    def is_written(self) -> NDArray[np.bool_]:
        return np.asarray(self.table["teacher"].is_valid(), bool)

    @cached_property
    def is_feedback(self) -> NDArray[np.bool_]:
        return np.array([part.is_feedback for part in self.parts], bool)[self.part_of]

    def read_from(self, *, role: str | None = None, source: str | None = None) -> Positions:
        """The positions of all that came from this source, dropped or not."""
        parts = [i for i, p in enumerate(self.parts) if p.role == role or p.source == source]
        return np.flatnonzero(np.isin(self.part_of, parts))

    def living(self, positions: Positions) -> Positions:
        return positions[self.alive[positions]]

    def drop(self, position: int, drop: Drop) -> None:
        assert self.alive[position], "a row is dropped once"
        self.alive[position] = False
        self.drops[int(position)] = drop

    def row(self, position: int) -> Row:
        stored = self.contents.one(position)
        return load_row(str(stored["id"]), str(stored["row"]))

    def rows(self, positions: Positions) -> list[Row]:
        return rows_in(self.contents.take(positions))

    def each_row(self, positions: Positions) -> Iterator[tuple[int, Row]]:
        """With its position. Only one batch is in memory at a time."""
        for batch in self.in_batches(positions):
            yield from zip(batch.tolist(), self.rows(batch), strict=True)

    def in_batches(self, positions: Positions, scale: float = 1) -> Iterator[Positions]:
        """Cut so that a batch of long documents takes no more memory than one of short rows."""
        weights = np.maximum(self.sizes[positions] / BATCH_BYTES, 1 / BATCH_ROWS) / scale
        return (positions[span] for span in spans(weights, 1))

    def place(self, position: int) -> str:
        return f"{self.parts[self.part_of[position]].name}:{self.lines[position]}"

    def counts(self) -> dict[str, int]:
        return dict(Counter(drop.reason for drop in self.drops.values()).most_common())

    def dropped_table(self) -> pa.Table:
        order = sorted(self.drops)
        drops = [self.drops[position] for position in order]
        columns = [
            [self.ids[position] for position in order],
            [self.parts[part].name for part in self.part_of[order].tolist()],
            self.lines[order],
            [drop.reason for drop in drops],
            [drop.detail for drop in drops],
            [None if drop.twin is None else self.ids[drop.twin] for drop in drops],
            [None if drop.similarity is None else round(drop.similarity, 4) for drop in drops],
        ]
        return pa.table(columns, schema=DROPPED)


def origins_of(table: pa.Table) -> Positions:
    """A hash of each row's prompt as it was before `data.transform`.

    Where many prompts were made from one, as from a fixed instruction, it says nothing about
    the row, and the finished prompt takes its place. Feedback has the origin of a row that was
    transformed into its prompt.
    """
    prompts, raw = numbers(table, "prompt"), numbers(table, "raw_prompt")
    if (raw < 0).all():
        return prompts
    distinct = np.unique(np.stack([raw, prompts]), axis=1)[0]
    values, counts = np.unique(distinct, return_counts=True)
    is_vague = (raw < 0) | np.isin(raw, values[counts > MOST_FORMS])
    origins = np.where(is_vague, prompts, raw)
    if len(feedback := np.flatnonzero(has_verdict(table))):
        rows = np.setdiff1d(np.flatnonzero(~is_vague), feedback)
        known = dict(zip(prompts[rows].tolist(), raw[rows].tolist(), strict=True))
        origins[feedback] = [known.get(prompt, prompt) for prompt in prompts[feedback].tolist()]
    return origins
