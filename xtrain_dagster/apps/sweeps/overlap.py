"""Whether any row is left to rank trials on, once the gate has its own."""

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.home import Home
from xtrain_dagster.core.last_used import last_entry
from xtrain_dagster.stages.data.metrics import DatasetMetrics
from xtrain_dagster.stages.data.stages import DATASET_SHARDS


def require_own_validation(home: Home, recipe: str) -> None:
    """A winner chosen on the gate's items would pass the gate by having been chosen."""
    shards = last_entry(home, recipe, DATASET_SHARDS.name)
    if shards is None:
        raise UsageError("The prepared data has gone from the store. Start the search again.")
    if not DatasetMetrics.of(shards).eval_rows:
        raise UsageError(
            "Trials are ranked on validation rows that the gate does not score, and none is left. "
            "Raise data.eval_split, or give data.eval_path rows that are in no suite."
        )
