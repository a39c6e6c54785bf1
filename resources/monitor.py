"""A view of a run from outside Dagster's event log. The command line draws its bars from it."""

from xtrain_dagster.base.errors import XtrainError
from xtrain_dagster.core.stage import Result
from xtrain_dagster.stages.data.quarantine.wording import QuarantinedFile


class Monitor:
    """Ignores every event, which suits runs launched from the UI."""

    def started(self, stage: str) -> None: ...

    def log(self, stage: str, message: str) -> None: ...

    def progress(self, stage: str, done: int, total: int | None, note: str) -> None: ...

    def finished(self, stage: str, result: Result, seconds: float) -> None: ...

    def set_aside(self, files: tuple[QuarantinedFile, ...]) -> None: ...

    def failed(self, stage: str | None, error: XtrainError) -> None:
        """`stage` is None when the run stopped before its first stage began."""
