"""A capture and what a client says of it, as an entry that can become a row."""

from collections.abc import Sequence

from xtrain_dagster.apps.serving.capture.feedback_body import FeedbackBody
from xtrain_dagster.apps.serving.errors import RequestError
from xtrain_dagster.personal_data.redactor import Redactor
from xtrain_dagster.pipeline.corrections import CorrectionCheck, CorrectionError
from xtrain_dagster.stages.data.messages import check_order, join_calls, turn
from xtrain_dagster.stages.data.row import Message
from xtrain_dagster.stages.data.values import BadRowError
from xtrain_dagster.traffic.captures import Capture
from xtrain_dagster.traffic.feedback import Feedback


def entry_about(capture: Capture) -> Feedback:
    """With no verdict yet. Raises RequestError."""
    try:
        if not capture.is_chat:
            raise BadRowError("it is a raw prompt or holds media, and a row is a chat in text")
        for each in capture.messages:
            if each["role"] != "tool" and not each["content"].strip() and "tool_calls" not in each:
                raise BadRowError(f"the {each['role']}'s turn is empty")
        check_order([*join_calls(capture.messages), turn("assistant", "")])
    except BadRowError as error:
        reason = f"Its prompt cannot become a training row: {error}."
        raise RequestError(reason, "id", code="not_trainable") from None
    shared = ("at", "release", "messages", "has_default_system", "tools", "answer", "is_whole")
    fields = {name: getattr(capture, name) for name in shared}
    return Feedback(id=capture.answer_id, origin="server", **fields)


def judged(
    about: Feedback, body: FeedbackBody, check: CorrectionCheck, redactors: Sequence[Redactor]
) -> Feedback:
    """Raises RequestError. Redaction may have been turned on since the capture."""
    messages, tools, answer = about.messages, about.tools, about.answer
    for redactor in redactors:
        labels = check.labels.values()
        messages, tools, (answer,) = redactor.chat(messages, tools, answer, labels=labels)
    correction, rating = None, body.rating
    if rating is None:
        try:
            correction = check.turn(body.correction, answer, tools)
        except CorrectionError as error:
            raise RequestError(str(error), "correction", code="invalid_value") from None
        if check.approves(correction, answer):
            correction, rating = None, True
    if rating is not None:
        field = "correction" if body.rating is None else "rating"
        if obstacle := _obstacle_to_rating(rating, answer, about, check):
            raise RequestError(obstacle, field, code="invalid_value")
    texts = {"messages": messages, "tools": tools, "answer": answer}
    verdict = {"correction": correction, "rating": rating}
    return about.model_copy(update=texts | verdict | {"origin": "server"})


def _obstacle_to_rating(
    rating: bool, answer: Message | None, about: Feedback, check: CorrectionCheck
) -> str | None:
    if answer is None:
        return "The answer is no longer known. Send a correction."
    if not rating:
        return None
    if not about.is_whole:
        return "The answer was cut short, so it cannot be approved. Send all of it as a correction."
    try:
        check.turn(answer, answer, about.tools)
    except CorrectionError as error:
        return f"The answer cannot be approved. {error}"
    return None
