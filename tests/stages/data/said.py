"""Entries of feedback, put straight into a bench's log."""

from datetime import UTC, datetime, timedelta

from tests.stages.data.rig import assistant, user
from xtrain_dagster.base.home import Home
from xtrain_dagster.traffic.feedback import Feedback, FeedbackLog

MIXED = {"data.mix": [{"source": "feedback"}]}
NAME = "data.mix[0]:feedback"


def entry(completion, prompt, answer, verdict, days_ago=0, **more):
    """`verdict` is a correction's text, or a rating."""
    is_rating = isinstance(verdict, bool)
    return Feedback(
        id=completion,
        at=datetime.now(UTC) - timedelta(days=days_ago),
        origin="server",
        messages=[user(prompt)] if isinstance(prompt, str) else prompt,
        answer=answer and assistant(answer),
        correction=None if is_rating else assistant(verdict),
        rating=verdict if is_rating else None,
        **more,
    )


def log_of(bench, recipe="tiny"):
    return FeedbackLog(Home(bench.folder / "home"), recipe)


def give(bench, *entries, recipe="tiny"):
    log_of(bench, recipe).add(entry(*each) if isinstance(each, tuple) else each for each in entries)
