"""What a candidate's weights were trained on before this run."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from xtrain_dagster.base.errors import StageError
from xtrain_dagster.core.model_names import RELEASE_PREFIX, parent_recipe
from xtrain_dagster.releases.receipt import read_receipt
from xtrain_dagster.releases.registry import Registry
from xtrain_dagster.stages.data.stages import SOURCE_ROWS
from xtrain_dagster.stages.data.trained_rows import prompts_in, trained_rows_in
from xtrain_dagster.stages.evaluate.stages import GateJob


class Inherited(NamedTuple):
    prompts: set[int]
    notices: list[str]


def inherited_prompts(job: GateJob) -> Inherited:
    """Of the release that a warm start continued, and of those under `model.name`."""
    found, seen = Inherited(set(), []), set()
    waiting = [*_nearest(job)]
    while waiting:
        if (folder := waiting.pop()) in seen:
            continue
        seen.add(folder)
        try:
            receipt = read_receipt(folder)
            source_key = receipt.stages[SOURCE_ROWS.name].key
            rows = trained_rows_in(folder, source_key, job.invocation.store, job.inputs.source_rows)
        except (StageError, OSError, ValueError):
            found.notices.append(
                f"These weights descend from {folder}, which cannot be read. If it was trained on "
                "items of the test, the confidence is too high."
            )
            continue
        found.prompts.update(prompts_in(rows))
        if parent_recipe(name := receipt.base_model.name):
            recipe, _, number = name.removeprefix(RELEASE_PREFIX).rpartition("@")
            waiting.append(Registry(folder.parents[1] / recipe).folder(int(number)))
    return found


def _nearest(job: GateJob) -> Iterator[Path]:
    if job.parent:
        yield job.parent.trained_rows.parent
    weights = job.pins.base
    while weights.base and not parent_recipe(weights.name):  # An adapter may lie on a release.
        weights = weights.base
    if weights.folder and parent_recipe(weights.name):
        yield weights.folder.parents[1]
