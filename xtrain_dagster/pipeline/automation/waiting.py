"""How many rows have come since a run. Counted in a process of its own, which can be cut short."""

import contextlib
import sys
from pathlib import Path
from typing import Any

from xtrain_dagster.base.home import Home
from xtrain_dagster.base.processes import output_of, python_module
from xtrain_dagster.base.record import Record
from xtrain_dagster.recipe.load import RecipeFile, load_recipe
from xtrain_dagster.stages.data.stages import SOURCE_ROWS
from xtrain_dagster.stages.data.watch import aged_out_files
from xtrain_dagster.store.store import Store

TIMEOUT_SECONDS = 40
"""Dagster gives a sensor's tick 60."""


class Waiting(Record):
    new: int
    """Distinct, valid rows that the run did not have, with prompts and passages for a teacher."""
    withdrawn: int
    """Rows that it had, and that were since removed, excluded or taken back. Ageing out is not."""


def rows_waiting(file: RecipeFile, home: Home, since: str | None) -> Waiting | None:
    """`since` is the key of a `source_rows`. None if they cannot be counted, or not in time."""
    command = python_module(__name__, str(file.path), str(home.root), since or "")
    try:
        return Waiting.model_validate_json(output_of(command, TIMEOUT_SECONDS) or "")
    except ValueError:
        return None


def count(file: RecipeFile, home: Home, since: str | None) -> Waiting | None:
    """What this parses stays in the cache, so the run that follows does not parse it again."""
    from xtrain_dagster.stages.data.ingest import read_now
    from xtrain_dagster.stages.data.parts import joined, read_parts
    from xtrain_dagster.stages.data.verdicts import aged_out_rows, is_latest, taken_back
    from xtrain_dagster.stages.data.written import UNANSWERED, UNWRITTEN

    def ids(table: Any) -> set[str]:
        """A written row counts as what the teacher was given, which is what a source holds."""
        table = joined([table])
        columns = (table[name].to_pylist() for name in ("id", "made_from", "reason"))
        return {
            made_from or own
            for own, made_from, reason in zip(*columns, strict=True)
            if made_from or reason in (None, UNANSWERED, UNWRITTEN)
        }

    def latest(table: Any, is_feedback: bool) -> Any:
        return table.filter(is_latest(table)) if is_feedback else table

    pins, read = read_now(file, home)
    now = set().union(*(ids(each.table) for each in read))
    standing = set().union(*(ids(latest(e.table, e.source.is_feedback)) for e in read))
    if not since:
        return Waiting(new=len(standing), withdrawn=0)
    if (entry := Store(home.store).get(SOURCE_ROWS.name, since)) is None:
        return None
    had, due = set[str](), set[str]()
    aged = aged_out_files(file, pins)
    for part, table in read_parts(entry.path).items():
        rows = ids(latest(table, part.is_feedback))
        had |= rows
        if part.name not in aged:
            due |= rows
    for each in read:
        due -= aged_out_rows(each.table)
        if each.source.is_feedback:
            now -= ids(taken_back(each.table)) - standing
    return Waiting(new=len(standing - had), withdrawn=len(due - now))


if __name__ == "__main__":
    recipe, root, key = sys.argv[1:]
    with contextlib.redirect_stdout(sys.stderr):  # A user's transform may print.
        waiting = count(load_recipe(Path(recipe)), Home(Path(root)), key)
    print(waiting.model_dump_json() if waiting else "")
