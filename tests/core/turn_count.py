"""A stage from outside the project. test_new_stage.py copies this file into the package."""

from xtrain_dagster.core.inputs import Inputs
from xtrain_dagster.core.stage import Stage
from xtrain_dagster.stages.data.shards import read_split
from xtrain_dagster.store.entry import Entry, Metrics, Output


class CountInputs(Inputs):
    dataset_shards: Entry


class CountMetrics(Metrics):
    turns: int


def build(job, reporter):
    turns = sum(len(row.messages) for row in read_split(job.inputs.dataset_shards.path, "train"))
    (job.out / "turns.txt").write_text(str(turns))
    return Output(identity=str(turns), metrics=CountMetrics(turns=turns).as_json())


TURN_COUNT = Stage(
    name="turn_count",
    description="How many turns the training rows have.",
    version=1,
    build=f"{__name__}:build",
    inputs=CountInputs,
    metrics=CountMetrics,
    placement=lambda _: "worker",
)
