"""Finding the rows that `data.exclude` names, and their near copies, and taking their text out."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xtrain_dagster.stages.data.arrow_files import Gather, Positions, readable_tables
from xtrain_dagster.stages.data.dedupe.minhash import signatures
from xtrain_dagster.stages.data.excluded_hashes import ANY_ANSWER, Excluded, Exclusions, Signatures
from xtrain_dagster.stages.data.excluded_listed import listed_rows
from xtrain_dagster.stages.data.excluded_written import (
    learn_from_releases,
    learn_written_ids,
    of_written,
    written_from_excluded,
)
from xtrain_dagster.stages.data.parallel import ordered_map
from xtrain_dagster.stages.data.parse import Parsed
from xtrain_dagster.stages.data.parts import SCHEMA, joined
from xtrain_dagster.stages.data.quotes import (
    COMMON_ROWS,
    Passage,
    holders,
    openings_of,
    passages_of,
    sentences_of,
    turns_of,
)
from xtrain_dagster.stages.data.row import load_row
from xtrain_dagster.stages.data.shards import rows_in
from xtrain_dagster.stages.data.stages import SOURCE_ROWS
from xtrain_dagster.stages.data.verdicts import read_verdict
from xtrain_dagster.stages.data.wording import whole_text
from xtrain_dagster.stages.data.written import UNANSWERED, WRITTEN, is_waiting
from xtrain_dagster.store.store import Store

LISTED, COPY = "data.exclude lists it", "it copies a row that data.exclude lists"
BATCH_ROWS, TEMPLATE_SAMPLE = 4096, 500
TEXT_COLUMNS = ["row", "slices", "passage"]


def excluded_rows(
    table: pa.Table, exclusions: Exclusions, *, keep: bool = True, is_all: bool = True
) -> dict[int, str]:
    """Each one's position and why. With `keep`, what it learns of them is saved in the home.

    `is_all` says that the table has all of a recipe's files, and so shows what they share.
    """
    gather, found = Gather(table), dict[int, str]()
    living = np.flatnonzero(np.asarray(table["row"].is_valid(), bool))
    spread = living[:: max(1, len(living) // TEMPLATE_SAMPLE)]

    @cache
    def others() -> list[str]:
        return [text for row in rows_in(gather.take(spread)) for text, _ in turns_of(row)]

    def parsed_at(at: int) -> Parsed:
        fields: Any = gather.one(at)
        return Parsed(**fields)

    for at, entry, more, is_copy in written_from_excluded(table, exclusions, others):
        found[at] = COPY if is_copy else LISTED
        exclusions.learn(entry, more, keep=keep)
    for at, entry, exchanges in listed_rows(table, exclusions):
        if at in found:  # It goes with its passage, and other passages may raise its question too.
            continue
        found[at], parsed = LISTED, parsed_at(at)
        row = parsed.as_row()
        more = Excluded(ids=frozenset([row.id]), openings=frozenset(openings_of(row, others())))
        if parsed.teacher:
            exchanges |= {(prompt, ANY_ANSWER) for prompt, _ in exchanges}
            more |= of_written(parsed, is_copy=False)
        if parsed.reason == UNANSWERED and row.kind == "text":
            more |= Excluded(sentences=frozenset(sentences_of(row)))
        if exchanges:  # Else its prompt is that of many rows.
            signed = frozenset(map(tuple, signatures([whole_text(row)]).tolist()))
            passages = frozenset(passages_of(row))
            more |= Excluded(exchanges=exchanges, signatures=signed, passages=passages)
        exclusions.learn(entry, more, keep=keep)
    cut_anew = _cut_anew(table, found, exclusions) if is_all else []
    for at, entry in (*_copies(table, living, exclusions), *cut_anew):
        found.setdefault(at, COPY)
        parsed = parsed_at(at)
        more = Excluded(openings=frozenset(openings_of(parsed.as_row(), others())))
        exclusions.learn(entry, more | of_written(parsed, is_copy=True), keep=keep)
    return found


def without_excluded(written: pa.Table, exclusions: Exclusions, store: Store) -> pa.Table:
    """The rows that a teacher has just written, without the text of those that are excluded."""
    if not exclusions.known:
        return written
    learn_written_ids((table for _, table in stored_tables(store)), exclusions)
    found = excluded_rows(written, exclusions)
    return without_text(written, found) if found else written


def _copies(table: pa.Table, living: Positions, exclusions: Exclusions) -> list[tuple[int, str]]:
    """The position of each row that is nearly an excluded one or quotes it, and that entry."""
    if not len(living) or not any(known.signatures for known in exclusions.known.values()):
        return []
    gather, passages = Gather(table.select(["id", "row"])), exclusions.by_passage()

    def read(start: int) -> tuple[Signatures, list[tuple[int, Passage]]]:
        batch = living[start : start + BATCH_ROWS].tolist()
        texts = [*map(whole_text, rows_in(gather.take(batch)))]
        return signatures(texts), [(batch[n], passage) for n, passage in holders(texts, passages)]

    signed, holding = [], defaultdict(set)
    for more, held in ordered_map(read, range(0, len(living), BATCH_ROWS)):
        signed.append(more)
        for at, passage in held:
            holding[passage].add(at)
    copies = [(int(living[n]), e) for n, e in exclusions.near_copies(np.concatenate(signed))]
    for passage, positions in holding.items():
        if len({_chat_of(table, at) for at in positions}) <= COMMON_ROWS:
            copies += [(at, passages[passage]) for at in positions]
    return copies


def _chat_of(table: pa.Table, at: int) -> str:
    """A row's id. Feedback on many replies of one chat counts once, by how the chat began."""
    row_id: str = table["id"][at].as_py()
    if not read_verdict(table["found"][at].as_py()):
        return row_id
    turns = load_row(row_id, table["row"][at].as_py()).messages
    return next((str(turn["content"]) for turn in turns if turn["role"] == "user"), row_id)


def _cut_anew(
    table: pa.Table, found: dict[int, str], exclusions: Exclusions
) -> list[tuple[int, str]]:
    """Each passage that alone has a sentence of an excluded one. A shared one tells nothing."""
    entries = {each: entry for entry, known in exclusions.known.items() for each in known.sentences}
    if not entries:
        return []
    waiting = [at for at in np.flatnonzero(is_waiting(table)).tolist() if at not in found]
    gather, holding = Gather(table.select(["id", "row"])), defaultdict(set)
    for start in range(0, len(waiting), BATCH_ROWS):
        batch = waiting[start : start + BATCH_ROWS]
        for n, sentence in holders([row.text for row in rows_in(gather.take(batch))], entries):
            holding[sentence].add(batch[n])
    return [
        (at, entries[sentence])
        for sentence, positions in holding.items()
        if len({table["id"][at].as_py() for at in positions}) == 1
        for at in positions
    ]


def learn_old_ids(exclusions: Exclusions, store: Store) -> None:
    """An id that today's rows lack may be one from before the recipe was edited."""
    unknown = {entry: known for entry, known in exclusions.known.items() if not known.ids}
    if not unknown:
        return
    wanted = Exclusions(exclusions.home, unknown, exclusions.recipe)
    for _, table in stored_tables(store):
        is_it = pc.is_in(table["id"], pa.array([*unknown], pa.string()))
        if pc.any(pc.and_(is_it, table["row"].is_valid())).as_py():
            excluded_rows(table, wanted, is_all=False)
    learn_from_releases(wanted)
    exclusions.known |= wanted.known


def stored_tables(store: Store) -> Iterator[tuple[Path, pa.Table]]:
    """Every parsed file that the store holds, and all the written rows."""
    for pattern in ("cache/parsed/*/*.arrow", f"{SOURCE_ROWS.name}/*/*.arrow", f"*/*/{WRITTEN}"):
        for path, table in readable_tables(sorted(store.root.glob(pattern))):
            yield path, joined([table])


def without_text(table: pa.Table, found: dict[int, str]) -> pa.Table:
    """These rows keep their id, their key and their line."""
    table = joined([table])
    is_out = np.isin(np.arange(table.num_rows), [*found])
    details = pa.array([found.get(at) for at in range(table.num_rows)], pa.string())
    # Taken, and not masked: Arrow leaves the bytes of a masked value where they were.
    rest = table.select(TEXT_COLUMNS).take(pa.array(np.arange(table.num_rows), mask=is_out))
    new = {
        **{name: rest[name] for name in TEXT_COLUMNS},
        "reason": pc.if_else(is_out, "excluded", table["reason"]),
        "detail": pc.if_else(is_out, details, table["detail"]),
    }
    return pa.table([new.get(name, table[name]) for name in SCHEMA.names], schema=SCHEMA)
