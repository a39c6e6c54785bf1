"""Finding the rows that `data.exclude` names, and their near copies, and taking their text out."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xtrain_dagster.data.arrow_files import Gather, map_table
from xtrain_dagster.data.dedupe.minhash import PERMUTATIONS, signatures
from xtrain_dagster.data.excluded import Excluded, Exclusions, Signatures, as_tuples
from xtrain_dagster.data.ledger import MOST_FORMS
from xtrain_dagster.data.parallel import ordered_map
from xtrain_dagster.data.parts import SCHEMA, joined
from xtrain_dagster.data.quotes import openings_of
from xtrain_dagster.data.row import Row, load_row
from xtrain_dagster.data.wording import answer_text, fingerprint, prompt_text, whole_text
from xtrain_dagster.store.store import Store

LISTED, COPY = "data.exclude lists it", "it is a near copy of a row that data.exclude lists"
BATCH_ROWS = 4096


def excluded_rows(table: pa.Table, exclusions: Exclusions, *, keep: bool = True) -> dict[int, str]:
    """Each one's position and why. What it learns of them is remembered, unless not to `keep`."""
    gather, found = Gather(table.select(["id", "row"])), dict[int, str]()
    living = np.flatnonzero(np.asarray(table["row"].is_valid(), bool))

    def rows(positions: Sequence[int]) -> list[Row]:
        stored = gather.take(positions)
        return [*map(load_row, stored["id"].to_pylist(), stored["row"].to_pylist())]

    for at, entry, raw in _listed(table, exclusions):
        (row,), found[at] = rows([at]), LISTED
        exchange = fingerprint(prompt_text(row)), fingerprint(answer_text(row))
        more = Excluded(
            ids=frozenset([row.id]),
            exchanges=frozenset([exchange, *([raw] if raw else [])]),
            signatures=as_tuples(signatures([whole_text(row)])),
            openings=frozenset(openings_of(row)),
        )
        exclusions.learn(entry, more, keep=keep)

    def sign() -> Signatures:
        batches = (living[n : n + BATCH_ROWS].tolist() for n in range(0, len(living), BATCH_ROWS))
        signed = ordered_map(lambda batch: signatures([*map(whole_text, rows(batch))]), batches)
        return np.concatenate([np.empty((0, PERMUTATIONS), np.uint16), *signed])

    for number, entry in [*exclusions.near_copies(sign)]:
        found.setdefault(at := int(living[number]), COPY)
        openings = frozenset(openings_of(rows([at])[0]))
        exclusions.learn(entry, Excluded(openings=openings), keep=keep)
    return found


def recall(exclusions: Exclusions, store: Store) -> None:
    """An id that today's rows lack may be one from before the recipe was edited."""
    unknown = {entry: known for entry, known in exclusions.known.items() if not known.ids}
    wanted = Exclusions(exclusions.home, unknown, exclusions.recipe)
    for _, table in stored_tables(store) if unknown else ():
        is_it = pc.is_in(table["id"], pa.array([*unknown], pa.string()))
        excluded_rows(table.filter(is_it), wanted)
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
) -> Iterator[tuple[int, str, tuple[int, int] | None]]:
    """Each row's position and entry, and its hashes from before the transform if they tell it."""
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
    raws = pa.array({row["raw_prompt"] for row in likely} - {None}, pa.int64())
    forms = defaultdict(set)
    for row in hashes.filter(pc.is_in(table["raw_prompt"], raws, skip_nulls=True)).to_pylist():
        forms[row["raw_prompt"]].add(row["prompt"])
    for at, row in zip(positions.tolist(), likely, strict=True):
        # A fixed instruction that the transform fills in is the raw prompt of every row.
        is_telling = row["raw_answer"] is not None and len(forms[row["raw_prompt"]]) <= MOST_FORMS
        raw = (row["raw_prompt"], row["raw_answer"]) if is_telling else None
        by_text = exchanges.get((row["prompt"], row["answer"])) or (raw and exchanges.get(raw))
        if entry := ids.get(row["id"]) or keys.get(row["key"]) or by_text:
            yield at, entry, raw
