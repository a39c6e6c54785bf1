"""When a source has too many bad rows to go on with, and what to tell the user."""

from collections import Counter
from collections.abc import Iterable
from difflib import get_close_matches
from itertools import islice
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.recipe.schema import Recipe
from xtrain_dagster.stages.data.exclude_file import without_comment
from xtrain_dagster.stages.data.excluded_hashes import Exclusions, is_id
from xtrain_dagster.stages.data.feedback_rows import feedback_notices
from xtrain_dagster.stages.data.kinds import METHODS, USUAL_COLUMNS, kind_for
from xtrain_dagster.stages.data.needless import BLANKED
from xtrain_dagster.stages.data.parse import lack_of
from xtrain_dagster.stages.data.quarantine.record import QUARANTINED
from xtrain_dagster.stages.data.row import Kind
from xtrain_dagster.stages.data.schema_rows import RESPELT
from xtrain_dagster.stages.data.sources.pinned import PinnedSource
from xtrain_dagster.stages.data.values import column_name
from xtrain_dagster.stages.data.wording import fingerprint
from xtrain_dagster.stages.data.written import is_waiting

MIN_TRAINING_ROWS = 10
CAUSES_SHOWN = 3
NAMES_SHOWN = 30
LLAMA_STACK_COLUMNS = ("dialog", "chat_completion_input", "expected_answer")
"""The API maps these for a request's `data_format`, and takes rows in any other format too."""
ANSWERLESS = ("it has no reply to learn from", "the assistant's turn is empty")
NOT_ASKED = (
    "The teacher answers no row of data.mix, nor one with a column that may be its answer, such "
    "as label or target. If that is no answer, add a blank column named output."
)
GENERATING = {
    "prompt": "For a teacher to write the answers, set data.generate: answers.",
    "text": "For a teacher to write rows from it, set data.generate to answers or questions.",
}


class UnreadableFileError(UsageError):
    """The fault lies in one file, and the others may be sound."""


class RenamedColumnError(UsageError):
    file: str


def check_rows(
    tables: list[tuple[str, pa.Table]], source: PinnedSource, recipe: Recipe
) -> list[str]:
    """Refuses the source, or returns a notice about the invalid rows that it may have."""
    if source.is_feedback:
        return feedback_notices(tables, source)
    total = sum(table.num_rows - int(has_reason(table, QUARANTINED).sum()) for _, table in tables)
    if not any(table.num_rows for _, table in tables):
        names = ", ".join(name for name, _ in tables[:CAUSES_SHOWN])
        raise UsageError(f"{source.field} has no rows: there are none in {names}.")
    columns = ["line", "reason", "detail", "found"]
    bad = [(n, t.select(columns).filter(pc.field("reason") == "invalid")) for n, t in tables]
    count = sum(table.num_rows for _, table in bad)
    if not count:
        return _check_columns(tables, source, recipe)
    causes = (
        f"{name}:{row['line']}: {row['detail']}"
        for name, table in bad
        for row in table.slice(0, CAUSES_SHOWN).to_pylist()
    )
    first = list(islice(causes, CAUSES_SHOWN))
    allowed = recipe.data.max_invalid_fraction
    if count < total and count / total <= allowed:
        dropped = f"{count:,} of {total:,} rows are invalid and were dropped, such as {first[0]}."
        return [dropped, *_check_columns(tables, source, recipe)]
    found = Counter(kind for _, table in bad for kind in table["found"].to_pylist())
    listed = "".join(f"\n  {cause}" for cause in first)
    raise UsageError(
        f"{source.field}: {count:,} of {total:,} rows are invalid, and data.max_invalid_fraction "
        f"allows {allowed * 100:g}%.{listed}\n{_remedy(found.most_common(1)[0][0], recipe)}"
    )


def has_reason(table: pa.Table, reason: str) -> NDArray[np.bool_]:
    return np.asarray(pc.equal(table["reason"], reason).fill_null(False), bool)


def _check_columns(
    tables: list[tuple[str, pa.Table]], source: PinnedSource, recipe: Recipe
) -> list[str]:
    """A row without a mapped column is read by the usual names, which would hide a typing slip."""
    counts, notices = _details(tables), []
    kept = sum(int(_is_kept(table).sum()) for _, table in tables)
    unread = counts.keys() - {RESPELT, *map(lack_of, source.spec.columns.values())}
    may_lack = recipe.data.generate == "answers" and source.role == "own"
    for ours, name in source.spec.columns.items():
        if not (count := counts[lack_of(name)]) or name in LLAMA_STACK_COLUMNS:
            continue
        # `data.eval_path` and the suites share these columns, and a file of prompts has fewer.
        is_slip = source.role != "validation" and (not may_lack or _may_mean(ours, name, unread))
        if count == kept and is_slip:
            raise UsageError(
                f"{source.field}.columns.{ours}: the rows have no column {name}. "
                "Correct the name, or take it out."
            )
        if may_lack and ours in ("output", "answer"):
            _refuse_renamed(tables, source.field, name)
        notices.append(f"{source.field}: {count:,} rows were read without a column {name}.")
    return notices + _withdrawn_notice(tables, source)


def _refuse_renamed(tables: list[tuple[str, pa.Table]], field: str, column: str) -> None:
    """A file that has the answers under a like name, which the teacher's would replace."""
    files = [(name, table, _details([(name, table)])) for name, table in tables]
    lacking = [each for each in files if each[2][lack_of(column)]]
    beside_it = {line for *_, lines in files if not lines[lack_of(column)] for line in lines}
    for name, table, _ in lacking:
        waiting = _details([(name, table.filter(is_waiting(table)))])
        for other in waiting.keys() - beside_it - {RESPELT, lack_of(column)}:
            if _may_mean("output", column, {other}):
                error = RenamedColumnError(
                    f"{field}: {name} has no column {column}, and has {other}. If those are its "
                    f"answers, rename that column. If not, add a blank column {column}."
                )
                error.file = name
                raise error


def _withdrawn_notice(tables: list[tuple[str, pa.Table]], source: PinnedSource) -> list[str]:
    places = []
    for name, table in tables:
        blanks = table.select(["line", "detail"]).filter(pc.starts_with(table["detail"], BLANKED))
        places += [f"{name}:{row['line']}: {row['detail']}" for row in blanks.to_pylist()]
    if not places:
        return []
    return [
        f"{source.field}: {len(places):,} of people's answers are withdrawn, such as by "
        f"{places[0]}. To keep them, give their file a name that sorts last."
    ]


def _may_mean(ours: str, name: str, unread: set[str]) -> bool:
    """Whether a column that no row has may be a slip for one that they do have."""
    if ours in ("output", "answer"):
        return bool(get_close_matches(column_name(name), map(column_name, unread)))
    return bool(unread)


def _is_kept(table: pa.Table) -> NDArray[np.bool_]:
    """Rows, and prompts that wait. A passage has no columns, and its `detail` is its title."""
    is_passage = pc.starts_with(table["row"], '{"kind":"text"').fill_null(False)
    is_prompt = is_waiting(table) & ~np.asarray(is_passage, bool)
    return np.asarray(table["reason"].is_null(), bool) | is_prompt


def _details(tables: list[tuple[str, pa.Table]]) -> Counter[str]:
    """How many kept rows have each line of `detail`."""
    counts: Counter[str] = Counter()
    for _, table in tables:
        details = table["detail"].filter(_is_kept(table)).drop_null()
        for each in details.value_counts().to_pylist():
            counts.update(dict.fromkeys(each["values"].split("\n"), each["counts"]))
    return counts


def left_out_notice(tables: list[tuple[str, pa.Table]], source: PinnedSource) -> list[str]:
    """Names each column that a row has and is not trained on, with its number of rows."""
    counts = _details(tables)
    for name in source.spec.columns.values():
        del counts[lack_of(name)]
    del counts[RESPELT]
    if not counts:
        return []
    named = [f"{name} ({count:,})" for name, count in counts.most_common(NAMES_SHOWN)]
    if len(counts) > NAMES_SHOWN:
        named.append(f"{len(counts) - NAMES_SHOWN:,} more")
    return [
        f"{source.field}: left out, with the number of rows that have each: {', '.join(named)}. "
        f"To learn from a column, name it in {source.field}.columns."
    ]


def respelt_notice(tables: list[tuple[str, pa.Table]], source: PinnedSource) -> list[str]:
    if not (count := _details(tables)[RESPELT]):
        return []
    return [
        f"{source.field}: {count:,} rows keep their answer's values, and are trained as "
        "data.answer_schema will have it written: required keys first, then the others, each in "
        "the schema's order, with no code fence and no needless escape."
    ]


def unmatched_exclusions(rows: pa.Table, exclusions: Exclusions) -> list[str]:
    """An entry that matches no row may be mistyped, and then its row is trained on."""
    gone = rows.select(["id", "key", "reason"]).filter(pc.field("reason") == "excluded")
    ids = set(gone["id"].to_pylist())
    keys = set(rows["key"].filter(rows["row"].is_null()).to_pylist())
    matched = {
        without_comment(entry)
        for entry, known in exclusions.known.items()
        if ids & {entry, *known.ids} or fingerprint(entry) in keys or known.questions
    }
    idle = sorted({*map(without_comment, exclusions.known)} - matched)
    if not idle:
        return []
    example = next((f", such as {entry}" for entry in idle if is_id(entry)), "")
    return [
        f"{len(idle):,} entries of data.exclude match no row{example}. If a row is still there, "
        "find its id with: xtrain data why TEXT"
    ]


def generating_advice(causes: Iterable[str]) -> str:
    """A sentence to append, where rows were dropped for having no answer."""
    return f" {GENERATING['prompt']}" if any(c.endswith(ANSWERLESS) for c in causes) else ""


def _remedy(found: Kind | Literal["unknown"] | None, recipe: Recipe) -> str:
    if found is None:
        return "Mend those rows, or raise data.max_invalid_fraction."
    kind, method = kind_for(recipe), recipe.train.method.kind
    needs = f"The method {method} needs {kind} data"
    columns = f"the columns for {USUAL_COLUMNS[kind]} in data.columns"
    if found == "unknown":
        remedy = f"{needs}. Name {columns}."
        return f"{remedy} {NOT_ASKED}" if recipe.data.generate == "answers" else remedy
    others = " or ".join(METHODS[found][:2])
    remedy = f"Set train.method.kind to {others}, or name {columns}."
    if found in GENERATING and kind == "conversation" and not recipe.data.generate:
        remedy += f" {GENERATING[found]}"
    elif recipe.data.generate == "answers":
        remedy += f" {NOT_ASKED}"
    return f"{needs}, and this is {found} data. {remedy}"
