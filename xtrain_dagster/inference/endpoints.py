"""How a run reaches the endpoints of its teacher and its judge."""

import uuid

from pydantic import Field

from xtrain_dagster.base.record import Record

REPLY_SECONDS = 300


class Endpoints(Record):
    run: str = Field(default_factory=lambda: uuid.uuid4().hex)
    """What the run's stages spend is added up under this name."""
    timeout_seconds: float = REPLY_SECONDS
