"""The user's own rows as tests: a suite's file, the held-out rows and the validation set."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Literal

from xtrain_dagster.base.errors import TransientError, UsageError
from xtrain_dagster.base.hashing import hash_file
from xtrain_dagster.personal_data.redactor import Redactor
from xtrain_dagster.recipe.data import Data
from xtrain_dagster.recipe.evaluation import JUDGED
from xtrain_dagster.recipe.functions import load_pinned
from xtrain_dagster.stages.data.columns import LABEL
from xtrain_dagster.stages.data.eval_sets.answers import UNREADABLE, final_answer, read_json
from xtrain_dagster.stages.data.eval_sets.excluded_items import not_excluded
from xtrain_dagster.stages.data.eval_sets.items import Item, Task, teachers_of, turn_items
from xtrain_dagster.stages.data.eval_sets.redacted import redacted_items
from xtrain_dagster.stages.data.eval_sets.test_set import TEXT_METRICS, fingerprint_of
from xtrain_dagster.stages.data.excluded_hashes import Exclusions
from xtrain_dagster.stages.data.redacting.errors import redacted_errors
from xtrain_dagster.stages.data.schema_rows import SchemaRows
from xtrain_dagster.stages.data.values import column_name
from xtrain_dagster.stages.evaluate.metrics import metric_of
from xtrain_dagster.stages.evaluate.pins import SuitePin

MUST_FIT_SCHEMA = ("exact_match", "json_match", "tool_call")
"""By these, no model could get an item right whose answer breaks `data.answer_schema`."""


def read_suite(
    suite: SuitePin,
    data: Data,
    exclusions: Exclusions,
    leave_out: Callable[[str], None] = lambda part: None,
    redactor: Redactor | None = None,
    counts: Counter[str] | None = None,
) -> tuple[Task, list[Item]]:
    """`counts` hears of the values that are replaced."""
    from xtrain_dagster.stages.data.rows_file import read_parsed  # It loads pyarrow.

    assert suite.path is not None, "the rows of data.test_split are not read here"
    transform = load_pinned(suite.transform, "data.transform") if suite.transform else None
    strict = suite.metric in MUST_FIT_SCHEMA
    schema = SchemaRows(suite.answer_schema, strict=strict) if suite.answer_schema else None
    is_judged = suite.metric == JUDGED
    unread: list[str] = []
    with redacted_errors(redactor):
        parsed = read_parsed(
            suite.path,
            data.columns,
            transform,
            suite.slices,
            unread.append,
            schema,
            prompts=is_judged,
            redactor=redactor,
        )
    items = [
        item.model_copy(update={"raw_prompt": each.raw_prompt, "slices": each.slice_values})
        for each in parsed
        for item in turn_items(suite.name, each.as_row(), data.system_prompt, unanswered=is_judged)
    ]
    if hash_file(suite.path) != suite.sha256:
        raise TransientError(f"{suite.path} changed during the run. Run it again.")
    place = f"{suite.path}: suite {suite.name}"
    if is_judged and not all(item.label for item in items):
        _require_no_references_in(unread, place)
    if redactor:
        items = redacted_items(not_excluded(items, exclusions), redactor, counts)
        unread[:] = redactor.texts(unread)
    for part in unread:
        leave_out(part)
    items = scorable(suite, not_excluded(items, exclusions), place)
    for item in items:
        if suite.metric == "json_match" and read_json(item.reference) is UNREADABLE:
            raise UsageError(
                f"{place} uses json_match, but the answer to {item.prompt[:60]!r} is not JSON."
            )
    return own_task(suite.name, "suite", suite.metric, items, suite.metric_sha256), items


def _require_no_references_in(unread: Sequence[str], place: str) -> None:
    from xtrain_dagster.stages.evaluate.judging.people import REFERENCES  # It loads pyarrow.

    for column in unread:
        if column_name(column) in (*REFERENCES, *LABEL):
            raise UsageError(
                f"{place} has items without a reference, and a column {column} that is not read. "
                f"If it holds the references, call it answer, or set data.columns.output: {column}."
                " If not, remove or rename it."
            )


def scorable(suite: SuitePin, items: list[Item], place: str) -> list[Item]:
    """Those that the suite's metric can mark. Refuses a suite that could not work."""
    if suite.metric != "loss":
        if any(item.reply is None for item in items):
            raise UsageError(f"{place} holds plain text, which only the metric loss can score.")
        if suite.metric != JUDGED:
            metric_of(suite)
    if suite.metric in TEXT_METRICS:
        # A turn that only calls a tool has no text to compare; it stays in later turns' history.
        items = [one for one in items if one.reply and final_answer(one.reply["content"]).strip()]
    if not items and suite.metric == JUDGED:
        raise UsageError(f"{place} has no item. Prompts without answers need a file of their own.")
    if not items:
        raise UsageError(f"{place} has no reference answer that {suite.metric} can score.")
    for column in suite.slices:
        if not any(column in item.slices for item in items):
            raise UsageError(f"{place} is sliced by {column}, and no row has such a column.")
    return items


def own_task(
    name: str,
    source: Literal["suite", "validation"],
    metric: str,
    items: Sequence[Item],
    metric_sha256: str | None = None,
) -> Task:
    return Task(
        name=name,
        source=source,
        metric=metric,
        unit="loss" if metric == "loss" else "points",
        higher_is_better=metric != "loss",
        items=len(items),
        fingerprint=fingerprint_of(items, metric, metric_sha256),
        agreement_with=teachers_of(items),
    )
