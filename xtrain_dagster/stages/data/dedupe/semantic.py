"""The semantic pass over a table's rows."""

import numpy as np
import pyarrow as pa

from xtrain_dagster.core.stage import Reporter
from xtrain_dagster.stages.data.arrow_files import Positions
from xtrain_dagster.stages.data.cache import RowCache
from xtrain_dagster.stages.data.dedupe.embedder import Embedder
from xtrain_dagster.stages.data.dedupe.repeats import Repeats
from xtrain_dagster.stages.data.dedupe.vectors import Vectors, cosine, similar_rows
from xtrain_dagster.stages.data.parallel import ordered_map
from xtrain_dagster.stages.data.row import content_id
from xtrain_dagster.stages.data.row_table import Drop, RowTable
from xtrain_dagster.stages.data.wording import shared_length, whole_text
from xtrain_dagster.store.store import Store

FORMAT = 1
SCHEMA = pa.schema({"id": pa.string(), "vector": pa.binary()})
WINDOW_BYTES = 600
"""Any model sees about this much of a text, in any script."""
PART_MARGIN = 0.1
"""Parts of two paraphrases are less alike than the wholes."""
SMALL_DIFFERENCE, LONGEST_WORD = 20, 20
GATHERED_AT_ONCE = 1 << 16


def drop_semantic(
    table: RowTable,
    positions: Positions,
    threshold: float,
    embedder: Embedder,
    store: Store,
    reporter: Reporter,
    *,
    corrects: bool,
) -> None:
    if not len(positions):
        return
    settings = [FORMAT, embedder.weights.identity, embedder.device.kind]
    cache = RowCache(store, "embeddings", settings, SCHEMA)
    vectors = _row_vectors(table, positions, embedder, cache, reporter)
    parts = _PartVectors(embedder, RowCache(store, "part-embeddings", settings, SCHEMA))
    repeats = Repeats(table, positions, corrects=corrects)

    def alike(a: str, b: str) -> bool:
        return a == b or cosine(parts.vector(a), parts.vector(b)) >= threshold - PART_MARGIN

    def confirm(index: int, other: int) -> bool:
        endings = _unseen_endings(whole_text(repeats.row(index)), whole_text(repeats.row(other)))
        return repeats.confirm(index, other, alike) and alike(*endings)

    for index, twin, similarity in similar_rows(vectors, threshold, confirm):
        table.drop(positions[index], Drop("semantic_duplicate", None, positions[twin], similarity))
    parts.save(reporter)


def _unseen_endings(a: str, b: str) -> tuple[str, str]:
    """Where long texts differ, with what they share at both ends cut away."""
    if max(len(a.encode()), len(b.encode())) <= WINDOW_BYTES:
        return "", ""
    left, right = a.split(), b.split()
    if min(len(left), len(right)) * LONGEST_WORD < len(a):  # a script without spaces
        left, right = list(a), list(b)
    opening = shared_length(left, right)
    closing = shared_length(left[opening:][::-1], right[opening:][::-1])
    rests = [" ".join(words[opening : len(words) - closing]) for words in (left, right)]
    if max(map(len, rests)) <= SMALL_DIFFERENCE:
        return "", ""
    ours, theirs = (rest.encode()[-WINDOW_BYTES:].decode(errors="ignore") for rest in rests)
    return ours, theirs


def _row_vectors(
    table: RowTable, positions: Positions, embedder: Embedder, cache: RowCache, reporter: Reporter
) -> Vectors:
    ids = [table.ids[position] for position in positions.tolist()]
    new = positions[cache.find(ids) < 0]

    def embed(batch: Positions) -> pa.RecordBatch:
        rows = table.rows(batch)
        vectors = embedder.embed([whole_text(row) for row in rows])
        return _as_batch([row.id for row in rows], list(vectors))

    if len(new):
        reporter.log(
            f"Embedding {len(new):,} new rows of {len(ids):,} with {embedder.weights.name}"
        )
        embedder.model  # noqa: B018  Loaded once, before the fork.
        if embedder.device.kind == "cpu":
            batches = ordered_map(embed, table.in_batches(new, scale=1 / 128))
        else:
            batches = (embed(batch) for batch in table.in_batches(new))
        cache.add(batches, len(new), "embeddings", reporter)
    found, gather = cache.find(ids), cache.gather()
    spans = range(0, len(ids), GATHERED_AT_ONCE)
    return np.concatenate(
        [_as_vectors(gather.take(found[i : i + GATHERED_AT_ONCE])) for i in spans]
    )


class _PartVectors:
    """Embeddings of the answers and endings of the few rows that need a second look."""

    def __init__(self, embedder: Embedder, cache: RowCache) -> None:
        self.embedder, self.cache, self.stored = embedder, cache, cache.gather()
        self.positions = {key: at for at, key in enumerate(cache.ids().to_pylist())}
        self.new: dict[str, Vectors] = {}

    def vector(self, text: str) -> Vectors:
        key = content_id(text)
        if key in self.positions:
            return _as_vectors(self.stored.take([self.positions[key]]))[0]
        if key not in self.new:
            self.new[key] = self.embedder.embed([text])[0]
        return self.new[key]

    def save(self, reporter: Reporter) -> None:
        if self.new:
            batch = _as_batch(list(self.new), list(self.new.values()))
            self.cache.add([batch], len(self.new), "embeddings", reporter)


def _as_batch(ids: list[str], vectors: list[Vectors]) -> pa.RecordBatch:
    return pa.record_batch([ids, [vector.tobytes() for vector in vectors]], schema=SCHEMA)


def _as_vectors(stored: pa.Table) -> Vectors:
    content = b"".join(stored["vector"].to_pylist())
    return np.frombuffer(content, np.int16).reshape(stored.num_rows, -1)
