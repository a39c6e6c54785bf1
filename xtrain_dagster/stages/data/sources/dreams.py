"""The training files that mindX's dream cycle leaves in each agent's long-term memory."""

import re
from dataclasses import replace

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.recipe.data import Source
from xtrain_dagster.recipe.load import RecipeFile
from xtrain_dagster.stages.data.sources import local, urls
from xtrain_dagster.stages.data.sources.pinned import Found, Listing, Wanted

FIELDS = ("path", "window_days", "include_evolutions")
DREAM = re.compile(r"[^/]+/(\d{8}_\d{6})_(training|evolutions)\.jsonl")

records = local.records


def pin(spec: Source, field: str, invocation: Invocation, kind: Wanted) -> Listing:
    items = local.with_digests(_dreams(spec, field, invocation.file), invocation.store)
    grouped = [each.model_copy(update={"group": each.name.rpartition("_")[2]}) for each in items]
    return Listing(items=tuple(grouped))


def stamp(spec: Source, field: str, file: RecipeFile, kind: Wanted) -> object:
    return [(each.name, each.stamp) for each in _dreams(spec, field, file)]


def _dreams(spec: Source, field: str, file: RecipeFile) -> list[Found]:
    """Oldest first, whichever agent wrote them."""
    wanted = ("training", "evolutions") if spec.include_evolutions else ("training",)

    def is_missed(name: str, may_be_folder: bool) -> bool:
        if match := DREAM.fullmatch(name):
            return match[2] in wanted
        return may_be_folder and "/" not in name

    # The folders beside ltm/ can hold millions of files.
    memory = f"{str(spec.path).rstrip('/')}/ltm"
    dated = [
        (match[1], replace(each, name=f"ltm/{each.name}"))
        for each in local.scan(memory, field, file, is_missed)
        if (match := DREAM.fullmatch(each.name)) and match[2] in wanted
    ]
    if not dated:
        raise UsageError(
            f"{field}: {urls.bare(str(spec.path))} holds no "
            "ltm/<agent>/<YYYYMMDD_HHMMSS>_training.jsonl. "
            "Give the folder that holds ltm/."
        )
    return local.recent([each for _, each in sorted(dated, key=lambda pair: pair[0])], spec, field)
