"""What is remembered of a recipe's last runs."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from filelock import FileLock
from pydantic import ConfigDict, Field

from xtrain_dagster.base.home import Home
from xtrain_dagster.base.locks import is_held
from xtrain_dagster.base.record import Stored
from xtrain_dagster.pipeline.automation.stamp import Watched
from xtrain_dagster.recipe.automation import Automation
from xtrain_dagster.stages.data.quarantine.wording import QuarantinedFile

Ending = Literal[
    "running", "released", "unchanged", "done", "refused", "failed", "interrupted", "cancelled"
]
"""`done`: a run of some stages only. A person asked for `cancelled`, but not `interrupted`."""

StartedBy = Literal["command", "ui", "automation"]


class Attempt(Stored):
    FORMAT = 2
    model_config = ConfigDict(populate_by_name=True)

    run_id: str
    origin: StartedBy
    started_at: datetime
    ended_at: datetime | None = None
    ending: Ending = "running"
    error: str | None = None
    transient: bool = Field(
        default=False, validation_alias="passing", serialization_alias="passing"
    )
    """Whether the error may go away by itself. The alias is its name in the stored file."""
    retry_after: float = 0
    """The seconds for which the service behind the error wanted no request."""
    retries: int = 0
    """The runs before it that met a transient fault, one after another."""
    warm: bool = False
    live: int | None = None
    """The live release when it ended."""
    not_live: int | None = None
    """The existing release that it arrived at, if that is not the live one."""
    watched: Watched | None = None
    settings: str | None = None
    rows: str | None = None
    """The key of its `source_rows`."""
    quarantined: tuple[QuarantinedFile, ...] = Field(default=(), exclude_if=lambda out: not out)
    automation: Automation
    """Kept so that someone can still be told when the recipe no longer loads."""

    @property
    def succeeded(self) -> bool:
        return self.ending in ("released", "unchanged", "done")

    @property
    def is_retryable(self) -> bool:
        return self.transient or self.ending == "interrupted"

    def as_killed(self) -> "Attempt":
        return self.model_copy(update={"ending": "interrupted", "error": "The run was killed."})


@dataclass(frozen=True)
class Attempts:
    home: Home
    recipe: str

    def lock(self) -> FileLock:
        """Held for a whole run. Unlike a run's status, it tells the truth after a kill."""
        return FileLock(self.home.locks / f"recipe-{self.recipe}.lock", thread_local=False)

    def is_running(self) -> bool:
        return is_held(self.lock())

    def last(self, *, whole: bool) -> Attempt | None:
        """`whole`: among runs of every stage with no override, the kind that automation makes."""
        attempt = self.read(whole=whole)
        if attempt and attempt.ending == "running" and not self.is_running():
            again = self.read(whole=whole)  # It may have ended in between.
            return attempt.as_killed() if again == attempt else again
        return attempt

    def read(self, *, whole: bool) -> Attempt | None:
        try:
            return Attempt.read(self.home.recipes / self.recipe / _name(whole))
        except (OSError, ValueError):  # Losing it costs one run that finds nothing to do.
            return None

    def write(self, attempt: Attempt, *, whole: bool) -> None:
        for name in {_name(whole), _name(False)}:
            attempt.write(self.home.recipes / self.recipe / name)


def _name(whole: bool) -> str:
    return "last_whole_run.json" if whole else "last_run.json"
