"""How a run went: what `xtrain run --json` prints and `xtrain_dagster.run` returns."""

from pathlib import Path
from typing import Literal

from pydantic import JsonValue

from xtrain_dagster.base.errors import GateRefusedError, StageError, XtrainError
from xtrain_dagster.base.record import Record
from xtrain_dagster.core.stage import Result
from xtrain_dagster.resources.monitor import Monitor
from xtrain_dagster.stages.data.quarantine.wording import QuarantinedFile

Status = Literal["built", "reused", "skipped", "blocked", "failed"]


class StageOutcome(Record):
    status: Status
    path: Path | None = None
    seconds: float = 0.0
    metrics: dict[str, JsonValue] = {}
    notices: tuple[str, ...] = ()


class Outcome(Record):
    recipe: str
    run_id: str
    ok: bool
    exit_code: int
    error: str | None
    stages: dict[str, StageOutcome]
    quarantined: tuple[QuarantinedFile, ...] = ()
    """What `data.quarantine` kept out of this run."""


class OutcomeRecorder(Monitor):
    """Keeps what happened to each stage. Subclass it to watch a run."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.stages: dict[str, StageOutcome] = {}
        self.error: XtrainError | None = None
        self.running: str | None = None
        self.interrupted = False
        self.quarantined: tuple[QuarantinedFile, ...] = ()

    def set_aside(self, files: tuple[QuarantinedFile, ...]) -> None:
        self.quarantined = files

    def started(self, stage: str) -> None:
        self.running = stage

    def finished(self, stage: str, result: Result, seconds: float) -> None:
        self.running = None
        self.stages[stage] = StageOutcome(
            status=result.status,
            path=result.path,
            seconds=round(seconds, 2),
            metrics=result.output.metrics,
            notices=result.output.notices,
        )

    def failed(self, stage: str | None, error: XtrainError) -> None:
        self.running, self.error = None, self.error or error
        if stage and stage not in self.stages:
            refused = isinstance(error, GateRefusedError)
            self.stages[stage] = StageOutcome(status="blocked" if refused else "failed")

    def outcome(self, recipe: str, run_id: str, selected: list[str], *, success: bool) -> Outcome:
        self.interrupted = not success and not self.error
        if self.interrupted:
            self.failed(self.running, StageError("The run was interrupted. Run again to continue."))
        return Outcome(
            recipe=recipe,
            run_id=run_id,
            ok=self.error is None,
            exit_code=self.error.exit_code if self.error else 0,
            error=str(self.error) if self.error else None,
            stages={
                name: self.stages.get(name, StageOutcome(status="blocked")) for name in selected
            },
            quarantined=self.quarantined,
        )
