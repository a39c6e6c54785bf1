"""The table of backends: the trainers other than the built-in one."""

from typing import TYPE_CHECKING

from xtrain_dagster.base.table import Table

if TYPE_CHECKING:
    from xtrain_dagster.stages.train.backends.task import Backend

BACKENDS: "Table[Backend]" = Table(
    __package__,
    {
        "axolotl": "axolotl:BACKEND",
        "unsloth": "unsloth:BACKEND",
        "torchtune": "torchtune:BACKEND",
        "primus": "primus:BACKEND",
    },
)
