"""Hashes of every row that a teacher was given or wrote. Stored replies outlast all results."""

from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from xtrain_dagster.base.errors import StageError, cause_of
from xtrain_dagster.base.files import replacing
from xtrain_dagster.base.home import Home
from xtrain_dagster.base.record import require_format
from xtrain_dagster.stages.data.excluded_hashes import Exclusions
from xtrain_dagster.stages.data.quotes import COMMON_ROWS
from xtrain_dagster.stages.data.wording import fingerprint
from xtrain_dagster.stages.data.written import is_waiting

ASKED, FORMAT = "asked.parquet", 1
PROMPTS = ("prompt", "raw_prompt")
HASHES = ("key", *PROMPTS)
SCHEMA = pa.schema(
    {"id": pa.string(), "reply": pa.string(), **dict.fromkeys(HASHES, pa.int64())},
    {"xtrain.format": str(FORMAT)},
)
"""`reply` is the id that the teacher's reply is stored under. A question has no reply to itself."""


def note_asked(home: Home, recipe: str, tables: Iterable[pa.Table]) -> None:
    """Of these parsed records, those that wait for the teacher or were written by it."""
    path = home.recipes / recipe / ASKED
    before = _read(path) if path.exists() else SCHEMA.empty_table()
    parts = [before]
    for table in tables:
        reply = pc.if_else(
            table["passage"].is_valid(), None, pc.coalesce(table["made_from"], table["id"])
        )
        rows = pa.table([table["id"], reply, *(table[name] for name in HASHES)], schema=SCHEMA)
        parts.append(rows.filter(pc.or_(table["teacher"].is_valid(), is_waiting(table))))
    distinct = pa.concat_tables(parts).group_by(SCHEMA.names, use_threads=False).aggregate([])
    if distinct.num_rows > before.num_rows:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            noted = distinct.replace_schema_metadata(SCHEMA.metadata)
            pq.write_table(noted, file, use_dictionary=False)
    pa.default_memory_pool().release_unused()


def asked_ids(home: Home, recipe: str) -> set[str]:
    """Those that its teacher's replies are stored under."""
    path = home.recipes / recipe / ASKED
    return {*_read(path)["reply"].drop_null().to_pylist()} if path.exists() else set()


def excluded_asked(exclusions: Exclusions) -> tuple[set[str], set[int]]:
    """The ids that the excluded rows have had, in any recipe, and the hashes of their prompts."""
    paths = sorted(exclusions.home.recipes.glob(f"*/{ASKED}"))
    tables = {path.parent.name: _read(path) for path in paths}
    ids, prompts = set[str](), exclusions.prompts()
    for recipe, table in tables.items():
        keys = map(fingerprint, exclusions.known) if recipe == exclusions.recipe else ()
        is_named = _is_in("id", exclusions.known) | _is_in("key", keys)
        named = table.filter(is_named)
        ids.update(named["reply"].drop_null().to_pylist())
        for column in PROMPTS:
            sharing = table.filter(_is_in(column, named[column].drop_null().to_pylist()))
            counts = sharing.group_by(column).aggregate([("reply", "count_distinct")]).to_pylist()
            prompts.update(n[column] for n in counts if n["reply_count_distinct"] <= COMMON_ROWS)
    for table in tables.values():
        has_prompt = _is_in("prompt", prompts) | _is_in("raw_prompt", prompts)
        found = table.filter((has_prompt | _is_in("reply", ids)) & pc.field("reply").is_valid())
        ids.update(found["id"].to_pylist(), found["reply"].to_pylist())
    return ids, prompts


def _is_in(column: str, values: Iterable[str | int]) -> pc.Expression:
    return pc.field(column).isin(pa.array([*values], SCHEMA.field(column).type))


def _read(path: Path) -> pa.Table:
    try:
        table = pq.read_table(path, use_threads=False)
    except (OSError, pa.ArrowInvalid) as error:
        raise StageError(
            f"{path} is damaged ({cause_of(error)}). Restore it, or delete it: a teacher's replies "
            "to rows that have left the store can then no longer be erased."
        ) from None
    require_format(int(table.schema.metadata[b"xtrain.format"]), FORMAT, path)
    return table
