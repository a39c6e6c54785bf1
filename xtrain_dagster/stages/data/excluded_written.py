"""Exclusion of written rows: each goes with the prompt or the passage that it was made from."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from xtrain_dagster.releases.release import TRAINED_ROWS
from xtrain_dagster.stages.data.arrow_files import Gather
from xtrain_dagster.stages.data.excluded_hashes import Excluded, Exclusions
from xtrain_dagster.stages.data.parse import Parsed
from xtrain_dagster.stages.data.quotes import letters_of, openings_of, turns_of
from xtrain_dagster.stages.data.row import Row
from xtrain_dagster.stages.data.wording import fingerprint
from xtrain_dagster.stages.data.written import UNANSWERED


def question_hash(text: str) -> int:
    return fingerprint(letters_of(text))


def of_written(parsed: Parsed, *, is_copy: bool) -> Excluded:
    """What keeps an excluded row from being written again. Nothing, for one of people's."""
    if parsed.passage is not None:
        asked = (text for text, is_asked in turns_of(parsed.as_row()) if is_asked)
        return Excluded(questions=frozenset(map(question_hash, asked)))
    origin = parsed.id if parsed.reason == UNANSWERED else parsed.made_from
    ids = frozenset([origin] if origin else [])
    return Excluded(copies=ids) if is_copy else Excluded(ids=ids)


def written_from_excluded(
    table: pa.Table, exclusions: Exclusions, others: Callable[[], Sequence[str]]
) -> Iterator[tuple[int, str, Excluded, bool]]:
    """Each row's position and entry, what to learn of it, and whether it goes as a copy.

    These are the questions on an excluded passage, and the prompts that are known as copies, with
    their answers.
    """
    listed, copies = exclusions.by_id(), exclusions.by_copy()
    origins = pc.coalesce(table["made_from"], table["id"])
    is_question = pc.and_(table["passage"].is_valid(), _is_among(origins, listed))
    is_out = pc.and_(table["row"].is_valid(), pc.or_(is_question, _is_among(origins, copies)))
    gather = Gather(table)
    for at in np.flatnonzero(np.asarray(is_out, bool)).tolist():
        fields: Any = gather.one(at)
        parsed, origin = Parsed(**fields), origins[at].as_py()
        if origin in listed and parsed.passage is None:
            continue
        openings = openings_of(parsed.as_row(), others())
        if parsed.passage:
            openings |= openings_of(Row(origin, "text", text=parsed.passage), others())
        ids = frozenset([str(parsed.id)] if parsed.teacher else [])
        more = Excluded(ids=ids, openings=frozenset(openings))
        yield at, listed.get(origin) or copies[origin], more, origin not in listed


def learn_written_ids(tables: Iterable[pa.Table], exclusions: Exclusions) -> None:
    """Of the rows that were once written from an excluded one. A release's test may hold them."""
    entries = exclusions.by_id()
    for table in tables:
        written = table.select(["id", "made_from"]).drop_null()
        for row in written.filter(_is_among(written["made_from"], entries)).to_pylist():
            exclusions.learn(entries[row["made_from"]], Excluded(ids=frozenset([row["id"]])))


def learn_from_releases(exclusions: Exclusions) -> None:
    """Which prompt a written answer was to. A release knows when the store no longer does."""
    is_listed = pc.field("id").isin([*exclusions.known])
    is_answer = pc.field("made_from").is_valid() & pc.field("document").is_null()
    for path in exclusions.home.releases.glob(f"*/[0-9]*/{TRAINED_ROWS}"):
        with suppress(OSError, pa.ArrowInvalid):
            if "made_from" in pq.read_schema(path).names:
                for row in pq.read_table(path, filters=is_listed & is_answer).to_pylist():
                    ids = frozenset([row["id"], row["made_from"]])
                    exclusions.learn(row["id"], Excluded(ids=ids))


def _is_among(column: pa.ChunkedArray, ids: Iterable[str]) -> pa.ChunkedArray:
    return pc.is_in(column, pa.array([*ids], pa.string()), skip_nulls=True)
