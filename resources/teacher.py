"""The teacher resource: the only way by which rows go to a teacher's or a judge's endpoint."""

import dagster as dg
from pydantic import Field

from xtrain_dagster.inference.endpoints import REPLY_SECONDS, Endpoints


class TeacherResource(dg.ConfigurableResource["TeacherResource"]):
    """Reaches the endpoints that recipes name as their teacher or judge."""

    timeout_seconds: float = Field(
        default=REPLY_SECONDS, gt=0, description="The longest wait for one reply."
    )

    def endpoints(self, run_id: str) -> Endpoints:
        return Endpoints(run=run_id, timeout_seconds=self.timeout_seconds)
