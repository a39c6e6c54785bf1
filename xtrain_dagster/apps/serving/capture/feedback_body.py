"""What a client may send to `POST /v1/feedback`."""

from typing import Any, NamedTuple

from xtrain_dagster.apps.serving.errors import RequestError
from xtrain_dagster.apps.serving.parameters import MOST_ANSWERS
from xtrain_dagster.inference.process import Json

FEEDBACK = "/v1/feedback"
MOST_BYTES = 1 << 20
KEYS = ("id", "index", "correction", "rating")
RATINGS = {"true": True, "up": True, "false": False, "down": False}
"""No number: 1 is a thumb up or the worst of five stars, and 0 or -1 may mean not rated."""


class FeedbackBody(NamedTuple):
    id: str
    choice: int
    correction: Any
    """None where there is a `rating`."""
    rating: bool | None


def read_feedback(sent: Json) -> FeedbackBody:
    """Raises RequestError."""
    given = {name: value for name, value in sent.items() if value is not None}
    if unknown := [name for name in given if name not in KEYS]:
        reason = f"{FEEDBACK} takes only {', '.join(KEYS)}. Leave it out."
        raise RequestError(reason, unknown[0][:80], code="unknown_parameter")
    if not isinstance(given.get("id"), str) or not given["id"].strip():
        code = "invalid_value" if "id" in given else "missing_required_parameter"
        raise RequestError("Give the id of the completion or response, as text.", "id", code=code)
    if type(index := given.get("index", 0)) is not int or not 0 <= index < MOST_ANSWERS:
        raise RequestError("Give the choice's index, from 0.", "index", code="invalid_value")
    if "correction" in given and "rating" in given:
        reason = "Send it or a correction, not both. A correction says that the answer was wrong."
        raise RequestError(reason, "rating", code="invalid_value")
    if "correction" not in given and "rating" not in given:
        raise RequestError("Send a correction or a rating.", code="missing_required_parameter")
    rating = _rating(given["rating"]) if "rating" in given else None
    return FeedbackBody(given["id"].strip(), index, given.get("correction"), rating)


def _rating(given: object) -> bool:
    if (rating := RATINGS.get(str(given).strip().lower())) is None:
        reason = (
            'Send true or "up" for a right answer, and false or "down" for a wrong one. '
            "Stars and other numbers do not say which it was: 1 may be the best or the worst."
        )
        raise RequestError(reason, "rating", code="invalid_value")
    return rating
