"""What `xtrain status` says of a recipe's traffic."""

from collections.abc import Iterator
from contextlib import contextmanager

from xtrain_dagster.base.errors import XtrainError, cause_of
from xtrain_dagster.base.home import Home
from xtrain_dagster.base.record import Record
from xtrain_dagster.pipeline.drift.drift import Drift, drift_of
from xtrain_dagster.recipe.catalog import BrokenRecipe
from xtrain_dagster.recipe.load import RecipeFile
from xtrain_dagster.releases.registry import Registry
from xtrain_dagster.releases.release import Release
from xtrain_dagster.stages.data.sources.feedback_counts import feedback_counts
from xtrain_dagster.stages.data.sources.table import sources_of
from xtrain_dagster.traffic.captures import Captures
from xtrain_dagster.traffic.expiry import days_text, kept_days, kept_since
from xtrain_dagster.traffic.feedback import FeedbackLog
from xtrain_dagster.traffic.losses import Loss, recent_loss
from xtrain_dagster.traffic.recent import count_captures


class TrafficStatus(Record):
    """What is None could not be read."""

    capture_days: float
    captured: int | None
    feedback: int | None
    feedback_waiting: int | None
    """What the live release's run did not have."""
    lost: Loss | None
    drift: Drift | None
    problems: tuple[str, ...]

    def lines(self, recipe: str) -> Iterator[str]:
        if self.captured is not None:
            days = days_text(self.capture_days)
            yield f"Requests captured in the last {days}: {self.captured:,}."
        if self.feedback is not None:
            waiting = self.feedback_waiting
            rest = (
                f" Not yet in the live release: {waiting:,}."
                if self.feedback and waiting is not None
                else ""
            )
            yield f"Feedback received: {self.feedback:,}.{rest}"
        if self.lost:
            yield str(self.lost)
        if self.drift:
            yield from self.drift.lines(recipe)
        yield from self.problems


def traffic_status(
    home: Home, entry: RecipeFile | BrokenRecipe, live: Release | None
) -> TrafficStatus | None:
    """None for a recipe that has no traffic, captures none and reads no feedback."""
    recipe, file = entry.name, entry if isinstance(entry, RecipeFile) else None
    serve, sources = (file.recipe.serve, sources_of(file.recipe.data)) if file else (None, ())
    learns = any(spec.source == "feedback" for _, _, spec in sources)
    if not ((home.traffic / recipe).is_dir() or (serve and serve.capture) or learns):
        return None
    problems: list[str] = []

    @contextmanager
    def reading(what: str) -> Iterator[None]:
        try:
            yield
        except (XtrainError, OSError) as error:
            problems.append(f"{what} cannot be read: {cause_of(error)}.")

    captures, since = Captures(home, recipe), kept_since(home, recipe, serve)
    captured = feedback = waiting = drift = None
    with reading("The captures"):
        captured = count_captures(captures, since)
    if live and (captured or (captured == 0 and serve and serve.capture)):
        with reading("The figures of drift"):
            drift = drift_of(home, recipe, live, since)
    if drift and drift.damaged:
        problems.append(f"{captures.database.path} has {drift.damaged:,} damaged captures.")
    with reading("The feedback"):
        if file:
            folder = Registry.of(home, recipe).folder(live.number) if live else None
            counts = feedback_counts(file, home, folder)
            feedback, waiting = sum(c.received for c in counts), sum(c.waiting for c in counts)
        else:
            feedback = FeedbackLog(home, recipe).last()
    if file and feedback and not learns:
        problems.append("The feedback is not trained on until data.mix has {source: feedback}.")
    return TrafficStatus(
        capture_days=kept_days(home, recipe, serve),
        captured=captured,
        feedback=feedback,
        feedback_waiting=waiting,
        lost=recent_loss(home, recipe),
        drift=drift,
        problems=tuple(problems),
    )
