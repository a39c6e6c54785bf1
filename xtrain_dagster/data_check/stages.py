"""The `data_check` stage."""

from pydantic import JsonValue

from xtrain_dagster.evaluate.pins import pin_scoring
from xtrain_dagster.evaluate.stages import SCORING
from xtrain_dagster.pipeline.stage import Stage
from xtrain_dagster.releases.release import Reference


def _as_witness(live: Reference) -> JsonValue:
    return [live.release.number, live.release.receipt, live.test_digest, bool(live.damage)]


DATA_CHECK = Stage(
    name="data_check",
    description="The data is much like what the live release was trained on, and little is lost.",
    version=1,
    build="xtrain_dagster.data_check.build:build",
    pin=pin_scoring,
    inputs=("source_rows", "eval_items", "dataset_shards", "token_shards"),
    reads=(*SCORING, "data.max_invalid_fraction"),
    placement=lambda _: "device",
    internal=True,
    checks="token_shards",
    consults=("live",),
    takes_from=_as_witness,
)
