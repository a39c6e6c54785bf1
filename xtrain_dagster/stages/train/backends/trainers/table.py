"""The table of backends: the trainers other than the built-in one."""

from typing import TYPE_CHECKING

from xtrain_dagster.base.table import Table

if TYPE_CHECKING:
    from xtrain_dagster.stages.train.backends.task import TrainingTask

BACKENDS: "Table[type[TrainingTask]]" = Table(
    __package__,
    {
        "axolotl": "axolotl:AxolotlTask",
        "unsloth": "unsloth:UnslothTask",
        "torchtune": "torchtune:TorchtuneTask",
        "primus": "primus:PrimusTask",
    },
)
