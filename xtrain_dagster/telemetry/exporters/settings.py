"""What an exporter's process is told, and what an exporter provides."""

import re
from collections.abc import Sequence
from typing import Protocol

from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.base.record import Record
from xtrain_dagster.recipe.telemetry import Exporter
from xtrain_dagster.telemetry.journal import Line


class ExportSettings(Record):
    """It travels on a command line, so it holds no secret."""

    exporter: Exporter
    job: str
    application_name: str
    run_name: str
    session_tag: str
    flush_seconds: float

    @property
    def session_name(self) -> str:
        """The same for all jobs of a run, and safe in a path or a query."""
        name = re.sub(r"[^\w-]+", "_", self.run_name, flags=re.ASCII)[:64]
        return f"{name}-{hash_value(self.session_tag)[:8]}"


class Sink(Protocol):
    def send(self, lines: Sequence[Line]) -> None: ...

    def close(self, succeeded: bool) -> None:
        """`succeeded` is false when the job failed, was stopped or was killed."""
