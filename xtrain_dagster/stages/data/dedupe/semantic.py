"""The semantic pass over a ledger's rows."""

from functools import lru_cache

import numpy as np
import pyarrow as pa

from xtrain_dagster.core.stage import Reporter
from xtrain_dagster.stages.data.arrow_files import Positions
from xtrain_dagster.stages.data.cache import RowCache
from xtrain_dagster.stages.data.dedupe.embedder import SCHEMA, Embedder, as_batch, as_vectors
from xtrain_dagster.stages.data.dedupe.same_answer import same_lesson
from xtrain_dagster.stages.data.dedupe.vectors import Vectors, cosine, similar_rows
from xtrain_dagster.stages.data.parallel import ordered_map
from xtrain_dagster.stages.data.row import content_id
from xtrain_dagster.stages.data.row_table import Drop, RowTable
from xtrain_dagster.stages.data.wording import shared_length, whole_text
from xtrain_dagster.store.store import Store

FORMAT = 1
WINDOW_BYTES = 600
"""Any model sees about this much of a text, in any script."""
PART_MARGIN = 0.1
"""Parts of two paraphrases are less alike than the wholes."""
TRIFLE = 20
GATHERED_AT_ONCE = 1 << 16


def drop_semantic(
    ledger: RowTable,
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
    vectors = _row_vectors(ledger, positions, embedder, cache, reporter)
    parts = _Parts(embedder, RowCache(store, "part-embeddings", settings, SCHEMA))
    row_at = lru_cache(maxsize=256)(lambda index: ledger.row(int(positions[index])))

    def alike(a: str, b: str) -> bool:
        return a == b or cosine(parts.vector(a), parts.vector(b)) >= threshold - PART_MARGIN

    def confirm(index: int, other: int) -> bool:
        ours, theirs = row_at(index), row_at(other)
        endings = _unseen_endings(whole_text(ours), whole_text(theirs))
        return same_lesson(ours, theirs, alike, corrects=corrects) and alike(*endings)

    for index, twin, similarity in similar_rows(vectors, threshold, confirm):
        ledger.drop(positions[index], Drop("semantic_duplicate", None, positions[twin], similarity))
    parts.save(reporter)


def _unseen_endings(a: str, b: str) -> tuple[str, str]:
    """Where long texts differ, with what they share at both ends cut away."""
    if max(len(a.encode()), len(b.encode())) <= WINDOW_BYTES:
        return "", ""
    left, right = a.split(), b.split()
    if min(len(left), len(right)) * TRIFLE < len(a):  # a script without spaces
        left, right = list(a), list(b)
    opening = shared_length(left, right)
    closing = shared_length(left[opening:][::-1], right[opening:][::-1])
    rests = [" ".join(words[opening : len(words) - closing]) for words in (left, right)]
    if max(map(len, rests)) <= TRIFLE:
        return "", ""
    ours, theirs = (rest.encode()[-WINDOW_BYTES:].decode(errors="ignore") for rest in rests)
    return ours, theirs


def _row_vectors(
    ledger: RowTable, positions: Positions, embedder: Embedder, cache: RowCache, reporter: Reporter
) -> Vectors:
    ids = [ledger.ids[position] for position in positions.tolist()]
    new = positions[cache.find(ids) < 0]

    def embed(batch: Positions) -> pa.RecordBatch:
        rows = ledger.rows(batch)
        vectors = embedder.embed([whole_text(row) for row in rows])
        return as_batch([row.id for row in rows], list(vectors))

    if len(new):
        reporter.log(
            f"Embedding {len(new):,} new rows of {len(ids):,} with {embedder.weights.name}"
        )
        embedder.model  # noqa: B018  Loaded once, before the fork.
        if embedder.device.kind == "cpu":
            batches = ordered_map(embed, ledger.in_batches(new, scale=1 / 128))
        else:
            batches = (embed(batch) for batch in ledger.in_batches(new))
        cache.add(batches, len(new), "embeddings", reporter)
    found, gather = cache.find(ids), cache.gather()
    spans = range(0, len(ids), GATHERED_AT_ONCE)
    return np.concatenate([as_vectors(gather.take(found[i : i + GATHERED_AT_ONCE])) for i in spans])


class _Parts:
    """Embeddings of the answers and endings of the few rows that need a second look."""

    def __init__(self, embedder: Embedder, cache: RowCache) -> None:
        self.embedder, self.cache, self.stored = embedder, cache, cache.gather()
        self.positions = {key: at for at, key in enumerate(cache.ids().to_pylist())}
        self.new: dict[str, Vectors] = {}

    def vector(self, text: str) -> Vectors:
        key = content_id(text)
        if key in self.positions:
            return as_vectors(self.stored.take([self.positions[key]]))[0]
        if key not in self.new:
            self.new[key] = self.embedder.embed([text])[0]
        return self.new[key]

    def save(self, reporter: Reporter) -> None:
        if self.new:
            batch = as_batch(list(self.new), list(self.new.values()))
            self.cache.add([batch], len(self.new), "embeddings", reporter)
