"""The recipe's `automation` section."""

from datetime import datetime
from typing import Self
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError
from pydantic import Field, NonNegativeFloat, field_validator, model_validator

from xtrain_dagster.recipe.section import Section, Variable


class Retention(Section):
    releases: int = Field(default=5, ge=1)
    """The newest releases that keep their weights. The live one and the champion always do."""
    days: float = Field(default=14, ge=0)
    """How long results, caches, logs and Dagster runs are kept after their last use."""


class Automation(Section):
    cron: str = "0 2 * * *"
    """When the schedule ticks."""
    timezone: str = "UTC"
    """The schedule's time zone."""
    nightly: bool = False
    """Whether the schedule starts turned on."""
    on_new_data: bool = False
    """Whether the sensor starts turned on."""
    settle_seconds: float = Field(default=30, ge=0)
    """How long the data must stay unchanged before the sensor launches a run."""
    min_new_rows: int = Field(default=1, ge=1)
    """The sensor waits for this many. A removed or excluded row does not wait."""
    retry_seconds: tuple[NonNegativeFloat, ...] = (60, 600, 3600)
    """The pause before each retry of an unattended run that met a transient fault."""
    webhook_env: Variable | None = None
    """The variable that holds a Slack-format webhook's address, for alerts."""
    heartbeat_env: Variable | None = None
    """The variable that holds an address to ping on each tick."""
    stale_after_hours: float | None = Field(default=None, gt=0, le=1e6)
    """Alert when no release has come for this long."""
    retention: Retention | None = None
    """Free space after each run. Without it, nothing is removed until `xtrain gc`."""

    @model_validator(mode="after")
    def _has_someone_to_tell(self) -> Self:
        if self.stale_after_hours and not self.webhook_env:
            raise ValueError("stale_after_hours needs webhook_env, or nobody would be told")
        return self

    @field_validator("cron")
    @classmethod
    def _is_cron(cls, cron: str) -> str:
        try:
            CronSim(cron, datetime.now())
        except CronSimError as error:
            raise ValueError(f"{cron!r} is not a cron line such as '0 2 * * *': {error}") from None
        return cron

    @field_validator("timezone")
    @classmethod
    def _is_time_zone(cls, timezone: str) -> str:
        try:
            ZoneInfo(timezone)
        except (ZoneInfoNotFoundError, ValueError, OSError):
            raise ValueError(f"{timezone!r} is not a time zone such as Europe/Paris") from None
        return timezone
