"""Finding rows in `source_rows` by an id, a place or some of their text."""

import re
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from xtrain_dagster.stages.data.arrow_files import map_table
from xtrain_dagster.stages.data.parse import Parsed
from xtrain_dagster.stages.data.parts import INDEX, Parts
from xtrain_dagster.stages.data.row import load_row
from xtrain_dagster.stages.data.wording import fingerprint, normalise, whole_text

ID_PREFIX = re.compile(r"[0-9a-fA-F]{8,32}")


def named_rows(folder: Path, query: str) -> Iterator[tuple[str, Parsed]]:
    """Each row's file, and the row, for an id or its start, a `data.id_column`, or FILE:LINE."""
    file, _, line = query.rpartition(":")
    for name, table in _files(folder):
        found = pc.equal(table["key"], fingerprint(query))
        if ID_PREFIX.fullmatch(query):
            found = pc.or_kleene(found, pc.starts_with(table["id"], query.lower()))
        if re.fullmatch("[0-9]{1,15}", line) and f"/{name}".endswith(f"/{file}"):
            found = pc.or_kleene(found, pc.equal(table["line"], int(line)))
        yield from _listed(name, table.filter(found))


def rows_saying(folder: Path, query: str) -> Iterator[tuple[str, Parsed]]:
    """Whatever the case and spacing, and in any turn but the system prompt."""
    wanted = normalise(query)
    # Arrow looks for one word, which JSON cannot have escaped, so that few rows need parsing.
    word = max(re.findall(r"\w+", query), key=len, default="")
    for name, table in _files(folder):
        likely = table.filter(pc.match_substring(table["row"], word, ignore_case=True))
        for _, each in _listed(name, likely):
            if wanted in whole_text(load_row(str(each.id), str(each.row))):
                yield name, each


def _files(folder: Path) -> Iterator[tuple[str, pa.Table]]:
    for part in Parts.read(folder / INDEX).parts:
        yield part.name, map_table(folder / part.stored)


def _listed(name: str, table: pa.Table) -> Iterator[tuple[str, Parsed]]:
    for batch in table.to_batches(1024):
        yield from ((name, Parsed(**fields)) for fields in batch.to_pylist())
