"""Where a recipe stands."""

import html
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

from cronsim import CronSim

from xtrain_dagster.base.errors import XtrainError
from xtrain_dagster.base.home import Home
from xtrain_dagster.base.record import Record
from xtrain_dagster.pipeline.automation.alerts import unsent
from xtrain_dagster.pipeline.automation.attempt import Attempts, Ending
from xtrain_dagster.pipeline.automation.due import follow_up_at
from xtrain_dagster.pipeline.automation.set_aside import set_aside_now
from xtrain_dagster.pipeline.automation.waiting import rows_waiting
from xtrain_dagster.pipeline.traffic_status import TrafficStatus, traffic_status
from xtrain_dagster.recipe.catalog import BrokenRecipe
from xtrain_dagster.recipe.load import RecipeFile
from xtrain_dagster.releases.registry import Registry
from xtrain_dagster.stages.data.quarantine.wording import QuarantinedFile
from xtrain_dagster.stages.data.stages import SOURCE_ROWS


class LastRun(Record):
    run_id: str
    started_at: datetime
    ending: Ending
    error: str | None


class Status(Record):
    recipe: str
    live_release: int | None = None
    verdict: str | None = None
    scores: dict[str, float] = {}
    agreement_with: dict[str, str] = {}
    """For each score that is only agreement with a teacher's answers, that teacher."""
    last_run: LastRun | None = None
    rows_waiting: int | None = None
    """Rows that the live release's run did not have. None where they could not be counted."""
    schedule_on: bool = False
    sensor_on: bool = False
    next_tick: datetime | None = None
    follow_up_at: datetime | None = None
    """Of a retry, or of the full retrain after a refused warm start."""
    quarantined: tuple[QuarantinedFile, ...] = ()
    traffic: TrafficStatus | None = None
    error: str | None = None


class UnsentAlert(Record):
    headline: str
    refused: bool
    problem: str | None


def unsent_alerts(home: Home) -> list[UnsentAlert]:
    return [
        UnsentAlert(
            headline=html.unescape(each.text.partition("\n")[0]),
            refused=each.refused,
            problem=each.problem,
        )
        for each in unsent(home)
    ]


def status_of(
    recipe: RecipeFile | BrokenRecipe, home: Home, *, schedule_on: bool, sensor_on: bool
) -> Status:
    attempts = Attempts(home, recipe.name)
    last, whole = attempts.last(whole=False), attempts.last(whole=True)
    status = Status(recipe=recipe.name, last_run=LastRun(**last.model_dump()) if last else None)
    try:
        live = Registry.of(home, recipe.name).snapshot().live
    except XtrainError as error:
        return status.model_copy(update={"error": str(error)})
    if live:
        facts = {"live_release": live.number, "verdict": live.verdict, "scores": live.scores}
        status = status.model_copy(update={**facts, "agreement_with": live.agreement_with})
    status = status.model_copy(update={"traffic": traffic_status(home, recipe, live)})
    if isinstance(recipe, BrokenRecipe):
        return status.model_copy(update={"error": recipe.error})
    automation = recipe.recipe.automation
    since = live.entries[SOURCE_ROWS.name] if live else None
    # Counting may mean fetching a whole data set, which a recipe that is never run should not cost.
    waiting = rows_waiting(recipe, home, since) if last or schedule_on or sensor_on else None
    ticks = CronSim(automation.cron, datetime.now(UTC).astimezone(ZoneInfo(automation.timezone)))
    return status.model_copy(
        update={
            "rows_waiting": waiting and waiting.new,
            "schedule_on": schedule_on,
            "sensor_on": sensor_on,
            "next_tick": next(ticks, None) if schedule_on else None,
            "follow_up_at": whole and follow_up_at(whole, automation),
            "quarantined": set_aside_now(recipe, home),
        }
    )
