"""A rerun asks no teacher and no judge: it pays for nothing, and sends no row anywhere."""

from collections.abc import Iterator
from typing import Any

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.home import Home
from xtrain_dagster.releases.receipt import Receipt
from xtrain_dagster.stages.data.stages import DATASET_SHARDS, SOURCE_ROWS
from xtrain_dagster.store.entry import Entry
from xtrain_dagster.store.store import Store

STAND_IN_METRIC = "contains"
"""For a judged suite, whose items still have to be kept out of training. No score is compared."""


def stored_entry(receipt: Receipt, stage: str, home: Home) -> Entry | None:
    recorded = receipt.stages[stage]
    entry = Store(home.store).get(stage, recorded.key)
    return entry if entry and entry.identity == recorded.identity else None


def stored_instead(receipt: Receipt, home: Home) -> dict[str, Entry]:
    """The release's own results, for the stages that cannot be built without asking."""
    entries = {}
    if receipt.recipe["data"].get("generate"):
        if not (rows := stored_entry(receipt, SOURCE_ROWS.name, home)):
            raise UsageError(
                f"This release cannot be trained again here: a teacher wrote its rows, and "
                f"{home.root} does not hold them. A rerun never asks a teacher, which may charge "
                "and answer differently. Set XTRAIN_HOME to a home that has the release's "
                "source_rows; gc removes them with its weights, or with an excluded row."
            )
        entries[SOURCE_ROWS.name] = rows
    # Such a file may have no references, and then only a judge could mark it.
    has_file = any(map(_is_judged_file, receipt.recipe["eval"]["suites"]))
    if has_file and (shards := stored_entry(receipt, DATASET_SHARDS.name, home)):
        entries[DATASET_SHARDS.name] = shards
    return entries


def without_asking(recipe: dict[str, Any], *, has_shards: bool) -> None:
    """Changes a receipt's recipe. With the stored shards, it needs no judged suite's file."""
    recipe.pop("teacher", None)
    for field in ("generate", "questions_per_passage"):
        recipe["data"].pop(field, None)
    section = recipe.get("eval", {})
    section.pop("judge", None)
    for suite in list(section.get("suites", ())):
        if has_shards and _is_judged_file(suite):
            section["suites"].remove(suite)
            section.get("regression", {}).get("per_task", {}).pop(suite["name"], None)
        elif suite.get("metric") == "judge":
            suite.update(metric=STAND_IN_METRIC, rubric=None)


def not_repeated(receipt: Receipt, *, has_shards: bool) -> Iterator[str]:
    if receipt.recipe["data"].get("generate"):
        yield (
            "The teacher was not asked: the rerun began from the stored source_rows, and does not "
            "show that the teacher wrote them."
        )
    if receipt.judge:
        yield "The judge was not asked, so the judged scores were not reproduced."
    if has_shards:
        yield "The stored dataset_shards were used, since a judged suite's file decided them."


def _is_judged_file(suite: dict[str, Any]) -> bool:
    return suite.get("metric") == "judge" and bool(suite.get("path"))
