"""Whether a recipe should run now, by hashes that are found without reading its data."""

from collections.abc import Callable, Mapping
from datetime import datetime, timedelta

from xtrain_dagster.base.errors import XtrainError
from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.base.retrying import Backoff
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.core.stage import Pins, Stage
from xtrain_dagster.pipeline.automation.attempt import Attempt, Watched
from xtrain_dagster.pipeline.graph import STAGES
from xtrain_dagster.recipe.automation import Automation
from xtrain_dagster.recipe.functions import pin_function
from xtrain_dagster.stages.data.sources.table import source_stamp, sources_of
from xtrain_dagster.stages.data.stages import SOURCE_ROWS


def schedule_skip(invocation: Invocation, last: Attempt | None) -> str | None:
    """Why the schedule launches no run, or None if it does."""
    if last is None or last.is_retryable or last.ending == "cancelled" or wants_full_retrain(last):
        return None
    if last.watched != watched(invocation) or _more_has_changed(invocation, last):
        return None
    return _nothing_changed(last)


def sensor_skip(invocation: Invocation, last: Attempt | None, now: Watched) -> str | None:
    """After a success only new data counts. After anything else, so does an edit."""
    if last is None or last.watched != now:
        return None
    if last.succeeded:
        return "No new data."
    if last.origin != "automation" and last.is_retryable:
        return None  # Nothing else will take up the data that this run left.
    return None if _more_has_changed(invocation, last) else _nothing_changed(last)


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


def watched(invocation: Invocation) -> Watched:
    """A source or model that cannot be reached is a state too, which ends when it is back."""
    return Watched(
        data=hash_value(_or_its_error(lambda: source_stamp(invocation.file)))[:16],
        model=hash_value(_or_its_error(lambda: invocation.base_model().identity))[:16],
    )


def settings_stamp(invocation: Invocation, frozen: Mapping[str, Pins] | None = None) -> str:
    """The recipe, and all else that it names. `frozen` saves a run from looking twice."""
    recipe, frozen = invocation.recipe, frozen or {}

    def pinned(stage: Stage[Pins]) -> object:
        # The data has its own stamp, and the receipt would change with a comment in the recipe.
        if stage is SOURCE_ROWS or stage.records_run or stage.skip(recipe):
            return stage.version
        return stage.version, _or_its_error(
            lambda: (frozen.get(stage.name) or stage.pin(invocation)).content()
        )

    def transform(field: str, reference: str) -> object:
        return _or_its_error(lambda: pin_function(reference, field, invocation.file).digest)

    transforms = [
        transform(field, spec.transform)
        for field, _, spec in sources_of(recipe.data)
        if spec.transform
    ]
    fields = recipe.model_dump(mode="json", exclude={"automation"})
    return hash_value([fields, transforms, invocation.send, *map(pinned, STAGES)])


def _or_its_error(look: Callable[[], object]) -> object:
    try:
        return look()
    except XtrainError as error:
        return "out of reach" if error.transient else str(error)
