"""Prompts that lack an answer and that the teacher need not be paid for."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.stages.data.arrow_files import Gather, numbers
from xtrain_dagster.stages.data.parts import joined
from xtrain_dagster.stages.data.row import load_row
from xtrain_dagster.stages.data.wording import system_text
from xtrain_dagster.stages.data.written import NO_COLUMN, is_waiting

BLANKED = "it blanks the answer at"


def without_needless(files: Sequence[tuple[str, pa.Table]]) -> list[pa.Table]:
    """Each file's table, in which no record waits that has a newer version or a person's answer.

    They are the files of `data`, and then those of `data.eval_path`, which has no `id_column`.
    """
    table = joined(each for _, each in files)
    starts = np.cumsum([0, *(each.num_rows for _, each in files)])
    keys, prompts, lines = (numbers(table, name).copy() for name in ("key", "prompt", "line"))
    waiting, answered = is_waiting(table), np.array(table["reason"].is_null(), bool)
    contents = Gather(table.select(["row"]))

    file_of = np.repeat(np.arange(len(files)), np.diff(starts))

    def place(at: int) -> str:
        return f"{files[file_of[at]][0]}:{lines[at]}"

    def asking(at: int) -> tuple[int, str]:
        """A prompt's hash leaves out the system prompt and the tools."""
        row = load_row("", str(contents.one(at)["row"]))
        return int(prompts[at]), hash_value([system_text(row), row.tools])

    shared = np.isin(prompts, np.intersect1d(prompts[waiting], prompts[answered]))
    askings = {at: asking(at) for at in np.flatnonzero(shared & (waiting | answered)).tolist()}
    versions = {(keys[at], asked): at for at, asked in askings.items() if answered[at]}
    # A list of prompts may have a blank column: it has no answer, and prompts that nobody answered.
    lists = set(np.setdiff1d(file_of[waiting & ~shared], file_of[answered]).tolist())
    drops: dict[int, tuple[str, str]] = {}
    for at, asked in askings.items():
        twin = versions.get((keys[at], asked)) if waiting[at] and keys[at] >= 0 else None
        if twin is not None and (file_of[at] in lists or table["found"][at].as_py() == NO_COLUMN):
            keys[at] = -1  # A list of prompts takes no answer back, wherever its name sorts.
            drops[at] = "superseded", f"by a person's answer at {place(twin)}"
        elif twin is not None and twin < at:
            drops[at] = "empty", f"{BLANKED} {place(twin)}"

    named = np.flatnonzero(keys >= 0).tolist()
    newest = dict(zip(keys[named].tolist(), named, strict=True))
    for at in named:
        if (last := newest[keys[at]]) != at:
            answered[at] = False
            if waiting[at]:
                drops[at] = "superseded", f"by {place(last)}"
    answers = {asked: at for at, asked in askings.items() if answered[at]}
    for at, asked in askings.items():
        if waiting[at] and asked in answers:
            drops.setdefault(at, ("superseded", f"by a person's answer at {place(answers[asked])}"))

    table = _with(table, "key", pa.array(keys, mask=keys < 0))
    is_dropped = np.isin(np.arange(table.num_rows), [*drops])
    for number, name in enumerate(("reason", "detail")):
        causes = [drops[at][number] if at in drops else None for at in range(table.num_rows)]
        table = _with(table, name, pc.if_else(is_dropped, pa.array(causes, "string"), table[name]))
    return [
        table.slice(start, each.num_rows)
        for start, (_, each) in zip(starts[:-1], files, strict=True)
    ]


def _with(table: pa.Table, name: str, column: pa.Array) -> pa.Table:
    return table.set_column(table.schema.get_field_index(name), name, column)
