"""Finding the rows that `data.exclude` names, and their near copies, and taking their text out."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xtrain_dagster.stages.data.arrow_files import Gather, map_table
from xtrain_dagster.stages.data.dedupe.minhash import PERMUTATIONS, signatures
from xtrain_dagster.stages.data.excluded_hashes import Excluded, Exclusions, Signatures, as_tuples
from xtrain_dagster.stages.data.parallel import ordered_map
from xtrain_dagster.stages.data.parts import SCHEMA, joined
from xtrain_dagster.stages.data.quotes import (
    COMMON_ROWS,
    Passage,
    holders,
    openings_of,
    passages_of,
    turns_of,
)
from xtrain_dagster.stages.data.row import Row, load_row
from xtrain_dagster.stages.data.wording import answer_text, fingerprint, whole_text
from xtrain_dagster.store.store import Store

LISTED, COPY = "data.exclude lists it", "it copies a row that data.exclude lists"
BATCH_ROWS, TEMPLATE_SAMPLE = 4096, 500


def excluded_rows(table: pa.Table, exclusions: Exclusions, *, keep: bool = True) -> dict[int, str]:
    """Each one's position and why. What it learns of them is remembered, unless not to `keep`."""
    gather, found = Gather(table.select(["id", "row"])), dict[int, str]()
    living = np.flatnonzero(np.asarray(table["row"].is_valid(), bool))

    def rows(positions: Sequence[int]) -> list[Row]:
        stored = gather.take(positions)
        return [*map(load_row, stored["id"].to_pylist(), stored["row"].to_pylist())]

    spread = living[:: max(1, len(living) // TEMPLATE_SAMPLE)].tolist()
    others = cache(lambda: [text for row in rows(spread) for text, _ in turns_of(row)])
    for at, entry, exchanges in _listed(table, exclusions):
        (row,), found[at] = rows([at]), LISTED
        more = Excluded(ids=frozenset([row.id]), openings=frozenset(openings_of(row, others())))
        if exchanges:  # Else its prompt is that of many rows.
            signed = as_tuples(signatures([whole_text(row)]))
            more |= Excluded(
                exchanges=exchanges, signatures=signed, passages=frozenset(passages_of(row))
            )
        exclusions.learn(entry, more, keep=keep)

    passages = exclusions.by_passage()

    def read(batch: list[int]) -> tuple[Signatures, list[tuple[int, Passage]]]:
        texts = [*map(whole_text, rows(batch))]
        return signatures(texts), [(batch[n], passage) for n, passage in holders(texts, passages)]

    is_known = any(known.signatures for known in exclusions.known.values())
    starts = range(0, len(living) if is_known else 0, BATCH_ROWS)
    batches = [*ordered_map(read, (living[n : n + BATCH_ROWS].tolist() for n in starts))]
    signed_rows = [np.empty((0, PERMUTATIONS), np.uint16), *(each for each, _ in batches)]
    copies = [
        (int(living[number]), entry)
        for number, entry in exclusions.near_copies(lambda: np.concatenate(signed_rows))
    ]
    holding = defaultdict(set)
    for at, passage in (pair for _, pairs in batches for pair in pairs):
        holding[passage].add(at)
    for passage, positions in holding.items():
        if len({table["id"][at].as_py() for at in positions}) <= COMMON_ROWS:
            copies += [(at, passages[passage]) for at in positions]
    for at, entry in copies:
        found.setdefault(at, COPY)
        openings = frozenset(openings_of(rows([at])[0], others()))
        exclusions.learn(entry, Excluded(openings=openings), keep=keep)
    return found


def recall(exclusions: Exclusions, store: Store) -> None:
    """An id that today's rows lack may be one from before the recipe was edited."""
    unknown = {entry: known for entry, known in exclusions.known.items() if not known.ids}
    wanted = Exclusions(exclusions.home, unknown, exclusions.recipe)
    for _, table in stored_tables(store) if unknown else ():
        is_it = pc.is_in(table["id"], pa.array([*unknown], pa.string()))
        if pc.any(pc.and_(is_it, table["row"].is_valid())).as_py():
            excluded_rows(table, wanted)
    exclusions.known |= wanted.known


def stored_tables(store: Store) -> Iterator[tuple[Path, pa.Table]]:
    """Every parsed file that the store holds."""
    patterns = ("cache/parsed/*/*.arrow", "source_rows/*/*.arrow")
    for path in [path for pattern in patterns for path in sorted(store.root.glob(pattern))]:
        with suppress(FileNotFoundError, pa.ArrowInvalid):
            yield path, joined([map_table(path)])


def without_text(table: pa.Table, found: dict[int, str]) -> pa.Table:
    """These rows keep their id, their key and their line."""
    is_out = np.isin(np.arange(table.num_rows), [*found])
    details = pa.array([found.get(at) for at in range(table.num_rows)], pa.string())
    # Taken, and not masked: Arrow leaves the bytes of a masked value where they were.
    rest = table.select(["row", "slices"]).take(pa.array(np.arange(table.num_rows), mask=is_out))
    new = {
        "row": rest["row"],
        "slices": rest["slices"],
        "reason": pc.if_else(is_out, "excluded", table["reason"]),
        "detail": pc.if_else(is_out, details, table["detail"]),
    }
    return pa.table([new.get(name, table[name]) for name in SCHEMA.names], schema=SCHEMA)


def _listed(
    table: pa.Table, exclusions: Exclusions
) -> Iterator[tuple[int, str, frozenset[tuple[int, int]]]]:
    """Each row's position and entry, and the hashes of its exchange that tell it from others."""
    ids = {each: entry for entry, known in exclusions.known.items() for each in (entry, *known.ids)}
    keys = {fingerprint(entry): entry for entry in exclusions.known}
    exchanges = exclusions.by_exchange()
    prompts = pa.array({prompt for prompt, _ in exchanges if prompt < 2**63}, pa.int64())
    lookups = {"id": pa.array([*ids], pa.string()), "key": pa.array([*keys], pa.int64())}
    is_likely = np.zeros(table.num_rows, bool)
    for name, values in (lookups | {"prompt": prompts, "raw_prompt": prompts}).items():
        is_likely |= np.asarray(pc.is_in(table[name], values, skip_nulls=True), bool)
    positions = np.flatnonzero(is_likely & np.asarray(table["row"].is_valid(), bool))
    hashes = table.select(["id", "key", "prompt", "answer", "raw_prompt", "raw_answer"])
    likely = Gather(hashes).take(positions).to_pylist()
    rows_with: dict[tuple[str, int], set[str]] = defaultdict(set)
    for column in ("prompt", "raw_prompt"):
        values = pa.array({row[column] for row in likely} - {None}, pa.int64())
        sharing = hashes.filter(pc.is_in(table[column], values, skip_nulls=True))
        for value, row_id in zip(
            sharing[column].to_pylist(), sharing["id"].to_pylist(), strict=True
        ):
            rows_with[column, value].add(row_id)
    for at, row in zip(positions.tolist(), likely, strict=True):
        if row["answer"] is None:  # Format 1 has no such column.
            row["answer"] = fingerprint(answer_text(load_row(row["id"], table["row"][at].as_py())))
        # A fixed question, with the ticket in the system turn or in the transform, tells nothing.
        telling = frozenset(
            (row[prompt], row[answer])
            for prompt, answer in (("prompt", "answer"), ("raw_prompt", "raw_answer"))
            if row[answer] is not None and len(rows_with[prompt, row[prompt]]) <= COMMON_ROWS
        )
        by_text = next((exchanges[pair] for pair in sorted(telling) if pair in exchanges), None)
        if entry := ids.get(row["id"]) or keys.get(row["key"]) or by_text:
            yield at, entry, telling
