"""What one stage would still ask of a teacher or a judge, for `xtrain plan`."""

from dataclasses import dataclass

from xtrain_dagster.stages.asking.request import Spending


@dataclass(frozen=True)
class Share:
    field: str
    """`teacher` or `eval.judge`."""
    purpose: str
    """What is asked for, as in `answers to the test`."""
    spending: Spending | None
    """None where it cannot be told yet."""
    note: str = ""
    """Why not; or what the figures leave out, or assume."""
    is_most: bool = False
    """Whether the requests are an upper bound, as where their texts are not known yet."""
    is_needed: bool = True
    """False where a cap leaves it out, and the run goes on."""
