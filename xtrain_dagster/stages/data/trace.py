"""Where a row came from, what became of it in a recipe's last run, and who trained on it."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from xtrain_dagster.base.home import Home
from xtrain_dagster.base.record import Record
from xtrain_dagster.core.last_used import last_entry
from xtrain_dagster.releases.receipt import read_receipt
from xtrain_dagster.releases.registry import Registry
from xtrain_dagster.releases.release import TRAINED_ROWS
from xtrain_dagster.stages.data.eval_sets.items import read_items
from xtrain_dagster.stages.data.excluded_hashes import ANY_ANSWER, lasting_id
from xtrain_dagster.stages.data.parse import Parsed
from xtrain_dagster.stages.data.parts import joined, read_parts
from xtrain_dagster.stages.data.quarantine.explain import explained
from xtrain_dagster.stages.data.quotes import COMMON_ROWS
from xtrain_dagster.stages.data.shards import DROPPED_FILE, Split, shard_files
from xtrain_dagster.stages.data.stages import DATASET_SHARDS, SOURCE_ROWS, TOKEN_SHARDS
from xtrain_dagster.stages.data.wording import fingerprint, normalise, said, whole_text
from xtrain_dagster.stages.data.written import UNANSWERED, UNWRITTEN
from xtrain_dagster.store.entry import Entry
from xtrain_dagster.store.store import Store

ID_PREFIX = re.compile(r"[0-9a-fA-F]{8,32}")
HELD_OUT: dict[Split, str] = {"eval": "validation", "test": "test"}

Files = Sequence[tuple[str, pa.Table]]
"""Each file's name, and its rows."""


class Twin(Record):
    id: str
    place: str | None
    text: str | None
    similarity: float | None


class RowHistory(Record):
    recipe: str
    id: str | None
    """An invalid, empty or filtered row has none."""
    exclude_as: str | None = None
    """For `data.exclude`, an entry that holds whatever the recipe and the home are."""
    place: str | None = None
    text: str | None = None
    fate: Literal["train", "validation", "test", "dropped", "read", "waiting", "gone"]
    """`read`: the last run stopped after source_rows. `gone`: it did not read the row at all."""
    teacher: str | None = None
    made_from: str | None = None
    """The id of the prompt or the passage that the teacher was given."""
    passage: str | None = None
    reason: str | None = None
    detail: str | None = None
    in_favour_of: Twin | None = None
    stands_for: tuple[str, ...] = ()
    """The ids of rows that were dropped as like this one."""
    releases: tuple[int, ...] = ()


def trace_rows(home: Home, recipe: str, query: str, today: Files = ()) -> Iterator[RowHistory]:
    """Builds nothing. Only if the last run has no such row does it look in the releases' data.

    `today` is the data as it is read now, which alone has the prompts and passages for a teacher.
    """
    store, registry = Store(home.store), Registry.of(home, recipe)
    releases = {each.number: registry.folder(each.number) for each in registry.snapshot().releases}
    last = _last_run(home, recipe)
    sources = [last.get(SOURCE_ROWS.name)]
    for folder in reversed(releases.values()):
        key = read_receipt(folder).stages[SOURCE_ROWS.name].key
        sources.append(store.get(SOURCE_ROWS.name, key))
    unanswered = [(name, rows.filter(pc.field("reason") == UNANSWERED)) for name, rows in today]
    given = {str(row.id): (name, row) for name, row in _matching(unanswered, query)}
    passages = {row.id for _, row in given.values() if row.as_row().kind == "text"}

    def history(files: Files, name: str, row: Parsed, fate: dict[str, Any]) -> RowHistory:
        is_passage = row.passage is not None or bool(passages & {row.id, row.made_from})
        return RowHistory(
            recipe=recipe,
            id=row.id,
            exclude_as=None if row.id in passages else _lasting_id(row, files),
            place=f"{name}, passage {row.line}" if is_passage else f"{name}:{row.line}",
            text=_text(row) or (_text(given[row.id][1]) if row.id in given else None),
            teacher=row.teacher,
            made_from=row.made_from,
            passage=row.passage,
            releases=_trained_on(row.id, releases),
            **fate,
        )

    for source in {each and each.path: each for each in sources}.values():
        files, seen = _files(source.path) if source else [], set[str | None]()
        for name, row in _matching(files, query, [*given]):
            seen |= {row.id, row.made_from}
            fate = _fate(last, name, row) if source == sources[0] else {"fate": "gone"}
            fate = explained(fate, home, recipe, source, name, row.line)
            yield history(files, name, row, fate)
        for name, row in (given[each] for each in given if each not in seen):
            yield history(today, name, row, {"fate": "waiting"})
        if seen or given:
            return
    yield from _suite_items(home, recipe, query)
    # The store may have been purged, and a release keeps its ids regardless.
    if ID_PREFIX.fullmatch(query):
        begins = pc.starts_with(pc.field("id"), query.lower())
        rows = {r["id"]: r for at in releases.values() for r in _select(at / TRAINED_ROWS, begins)}
        for row_id, marks in sorted(rows.items()):
            document = marks.get("document")
            yield RowHistory(
                recipe=recipe,
                id=row_id,
                place=document and f"{document}, passage {marks['passage_number']}",
                fate="gone",
                teacher=marks.get("teacher"),
                made_from=marks.get("made_from"),
                releases=_trained_on(row_id, releases),
            )


def _files(source_rows: Path) -> Files:
    return [(part.name, joined([table])) for part, table in read_parts(source_rows).items()]


def _matching(
    files: Files, query: str, origins: Sequence[str] = ()
) -> Iterator[tuple[str, Parsed]]:
    """`origins` are the prompts and passages that match, which stand for what became of them."""
    named = [*_named_rows(files, query)]
    yield from named or _rows_saying(files, query, origins)


def _named_rows(files: Files, query: str) -> Iterator[tuple[str, Parsed]]:
    """Each row's file, and the row, for an id or its start, a `data.id_column`, or FILE:LINE."""
    file, _, line = query.rpartition(":")
    for name, table in files:
        found = pc.equal(table["key"], fingerprint(query))
        if ID_PREFIX.fullmatch(query):
            for column in ("id", "made_from"):
                found = pc.or_kleene(found, pc.starts_with(table[column], query.lower()))
        if re.fullmatch("[0-9]{1,15}", line) and f"/{name}".endswith(f"/{file}"):
            found = pc.or_kleene(found, pc.equal(table["line"], int(line)))
        for fields in table.filter(found).to_pylist():
            yield name, Parsed(**fields)


def _rows_saying(files: Files, query: str, origins: Sequence[str]) -> Iterator[tuple[str, Parsed]]:
    """Whatever the case and spacing: in any turn but the system prompt, or else in its passage."""
    wanted, ids = normalise(query), pa.array(origins, pa.string())
    # Arrow looks for one word, which JSON cannot have escaped, so that few rows need parsing.
    word = max(re.findall(r"\w+", query), key=len, default="")
    by_origin, known = [], set(origins)
    for name, table in files:
        is_likely = pc.is_in(pc.coalesce(table["made_from"], table["id"]), ids)
        for column in ("row", "passage"):
            has_word = pc.match_substring(table[column], word, ignore_case=True)
            is_likely = pc.or_kleene(is_likely, has_word)
        for batch in table.filter(is_likely).to_batches(1024):
            for each in (Parsed(**fields) for fields in batch.to_pylist()):
                if each.row and wanted in whole_text(each.as_row()):
                    yield name, each
                elif (each.made_from or each.id) in known or wanted in normalise(
                    each.passage or ""
                ):
                    by_origin.append((name, each))
    yield from by_origin


def _lasting_id(row: Parsed, files: Files) -> str | None:
    """None where many rows have its prompt. A teacher's answer is no part of it."""
    table = joined(table for _, table in files)
    is_taught = row.teacher or row.reason in (UNANSWERED, UNWRITTEN)
    pairs = {"raw_prompt": (row.raw_prompt, row.raw_answer), "prompt": (row.prompt, row.answer)}
    for column, (prompt, answer) in pairs.items():
        if prompt is not None and answer is not None:
            alike = table["id"].filter(pc.equal(table[column], prompt))
            if pc.count_distinct(alike).as_py() <= COMMON_ROWS:
                return lasting_id(prompt, ANY_ANSWER if is_taught else answer)
    return None


def _suite_items(home: Home, recipe: str, query: str) -> Iterator[RowHistory]:
    if not (entry := last_entry(home, recipe, "eval_items")):
        return
    for task, items in read_items(entry.path).items():
        for item in items:
            if item.messages and normalise(query) in normalise(item.text):
                name = lasting_id(*item.as_written)
                yield RowHistory(
                    recipe=recipe, id=None, exclude_as=name, place=task, text=item.text, fate="test"
                )


def _last_run(home: Home, recipe: str) -> dict[str, Entry]:
    """The data stages as far as each was made from the one before."""
    entries: dict[str, Entry] = {}
    for stage in (SOURCE_ROWS.name, DATASET_SHARDS.name, TOKEN_SHARDS.name):
        entry = last_entry(home, recipe, stage)
        inputs = entry.manifest.ingredients.inputs if entry else {}
        if not entry or any(inputs.get(n, e.identity) != e.identity for n, e in entries.items()):
            break
        entries[stage] = entry
    return entries


def _fate(last: dict[str, Entry], name: str, row: Parsed) -> dict[str, Any]:
    if row.reason:
        return {"fate": "dropped", "reason": row.reason, "detail": row.detail}
    if DATASET_SHARDS.name not in last:
        return {"fate": "read"}
    shards, is_it = last[DATASET_SHARDS.name].path, pc.field("id") == row.id
    is_here = is_it & (pc.field("file") == name) & (pc.field("line") == row.line)
    drops = _select(shards / DROPPED_FILE, is_here)
    if not drops and TOKEN_SHARDS.name in last:
        drops = _select(last[TOKEN_SHARDS.name].path / DROPPED_FILE, is_it)
    if drops:
        twin = _twin(last, drops[0]) if drops[0].get("duplicate_of") else None
        causes = {name: drops[0][name] for name in ("reason", "detail")}
        return {"fate": "dropped", "in_favour_of": twin, **causes}
    is_alike = pc.field("reason").isin(["near_duplicate", "semantic_duplicate"])
    alike = _select(shards / DROPPED_FILE, is_alike & (pc.field("duplicate_of") == row.id))
    fate = "train"
    for split, held_out in HELD_OUT.items():
        if any(_select(path, is_it, ["id"]) for path in shard_files(shards, split)):
            fate = held_out
            break
    return {"fate": fate, "stands_for": [each["id"] for each in alike]}


def _twin(last: dict[str, Entry], drop: dict[str, Any]) -> Twin:
    """Of several exact copies, the one that was not dropped as one."""
    twin_id, shards = drop["duplicate_of"], last[DATASET_SHARDS.name].path
    is_copy = (pc.field("id") == twin_id) & (pc.field("reason") == "exact_duplicate")
    copies = {(each["file"], each["line"]) for each in _select(shards / DROPPED_FILE, is_copy)}
    named = _named_rows(_files(last[SOURCE_ROWS.name].path), twin_id)
    rows = (pair for pair in named if pair[1].id == twin_id)
    name, row = next(pair for pair in rows if (pair[0], pair[1].line) not in copies)
    place = f"{name}, passage {row.line}" if row.passage else f"{name}:{row.line}"
    return Twin(id=twin_id, place=place, text=_text(row), similarity=drop["similarity"])


def _trained_on(row_id: str | None, releases: dict[int, Path]) -> tuple[int, ...]:
    is_it = pc.field("id") == (row_id or "")
    return tuple(n for n, folder in releases.items() if _select(folder / TRAINED_ROWS, is_it))


def _text(parsed: Parsed) -> str | None:
    if parsed.row is None:
        return None
    row = parsed.as_row()
    turns = (*row.messages, *row.chosen, *row.rejected)
    lines = [f"{turn['role']}: {said(turn).strip()}" for turn in turns if turn["role"] != "system"]
    return "\n".join([*lines, row.text]).strip()


def _select(path: Path, condition: Any, columns: list[str] | None = None) -> list[dict[str, Any]]:
    return pq.read_table(path, columns=columns, filters=condition).to_pylist()
