"""Whether a recipe should run now. Each function gives the reason if it should not."""

from datetime import datetime, timedelta

from xtrain_dagster.base.errors import XtrainError
from xtrain_dagster.base.retrying import Backoff
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.pipeline.automation.attempt import Attempt
from xtrain_dagster.pipeline.automation.stamp import Watched, settings_stamp, watched
from xtrain_dagster.pipeline.automation.waiting import rows_waiting
from xtrain_dagster.recipe.automation import Automation
from xtrain_dagster.stages.data.sources.feedback_counts import entries_since
from xtrain_dagster.stages.publish.catching_up import missed_rollback
from xtrain_dagster.stages.publish.survey import is_behind


def schedule_skip(invocation: Invocation, last: Attempt | None) -> str | None:
    if last is None or last.is_retryable or last.ending == "cancelled" or wants_full_retrain(last):
        return None
    if last.watched != watched(invocation) or _more_has_changed(invocation, last):
        return None
    if missed_rollback(invocation) or (last.succeeded and is_behind(invocation)):
        return None
    return _nothing_changed(last)


def sensor_skip(invocation: Invocation, last: Attempt | None, now: Watched) -> str | None:
    """After a success only new data counts. After anything else, so does an edit."""
    if last is None or last.watched != now:
        return None
    if has_rollback_to_send(invocation, last):
        return None
    if last.succeeded:
        return "No new data."
    if last.origin != "automation" and last.is_retryable:
        return None  # Nothing else will take up the data that this run left.
    return None if _more_has_changed(invocation, last) else _nothing_changed(last)


def waits_for_rows(invocation: Invocation, last: Attempt | None, now: Watched) -> bool:
    """Whether nothing but `automation.min_new_rows` of them would call for a run.

    After a run that did not succeed, any change to a file may be the cure. Feedback keeps coming.
    """
    least = invocation.recipe.automation.min_new_rows
    if last is None:
        return least > 1
    if last.watched is None or sensor_skip(invocation, last, last.watched) is None:
        return False
    if last.succeeded:
        return least > 1 and last.watched.model == now.model
    return last.watched.settling == now.settling


def too_few(invocation: Invocation, last: Attempt | None) -> str | None:
    file, home = invocation.file, invocation.home
    least = invocation.recipe.automation.min_new_rows
    if last and not last.rows and not last.succeeded:  # It failed before it had rows to compare.
        try:
            new = entries_since(file, home, last.started_at.timestamp())
        except XtrainError:
            return None
        what = "entries of feedback"
    elif (
        waiting := rows_waiting(file, home, last.rows if last else None)
    ) and not waiting.withdrawn:
        new, what = waiting.new, "rows"
    else:
        return None
    if new >= least:
        return None
    return f"{new:,} new {what} are waiting. automation.min_new_rows is {least:,}."


def has_rollback_to_send(invocation: Invocation, last: Attempt) -> bool:
    """Once for each rollback, or a sensor would start run after run while Ollama is down."""
    return last.live != invocation.registry.live_number() and missed_rollback(invocation)


def wants_full_retrain(last: Attempt) -> bool:
    return last.ending == "refused" and last.warm


def follow_up_at(last: Attempt, automation: Automation) -> datetime | None:
    """When this run is followed by another although nothing has changed, if it is."""
    ended = last.ended_at or last.started_at
    if wants_full_retrain(last) and last.origin != "command":  # A command runs it at once.
        return ended
    delays = automation.retry_seconds
    if last.is_retryable and last.origin == "automation" and last.retries < len(delays):
        return ended + timedelta(seconds=Backoff(delays).pause(last.retries + 1, last.retry_after))
    return None


def _more_has_changed(invocation: Invocation, last: Attempt) -> bool:
    live = invocation.registry.live_number()
    rejudged = last.ending == "refused" and live != last.live
    return rejudged or last.settings != settings_stamp(invocation)


def _nothing_changed(last: Attempt) -> str:
    since = f"Nothing has changed since run {last.run_id[:8]}"
    if last.succeeded:
        return f"{since}."
    what = {"refused": "was refused by the gate", "failed": "failed"}
    return f"{since}, which {what.get(last.ending, f'was {last.ending}')}."
