"""`POST /v1/feedback`: finding the answer, and putting what is said of it on disk."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from http import HTTPStatus

from xtrain_dagster.apps.serving.capture.feedback_body import FeedbackBody, read_feedback
from xtrain_dagster.apps.serving.capture.feedback_entry import entry_about, judged
from xtrain_dagster.apps.serving.capture.settings import Settings, redactors_of
from xtrain_dagster.apps.serving.capture.writer import CaptureWriter, failure_text
from xtrain_dagster.apps.serving.errors import RequestError
from xtrain_dagster.apps.serving.ids import made_at
from xtrain_dagster.apps.serving.redacting import redacted_error
from xtrain_dagster.apps.serving.seldom import Seldom
from xtrain_dagster.base.errors import XtrainError, cause_of, is_disk_full
from xtrain_dagster.inference.answering import Answering
from xtrain_dagster.inference.process import Json
from xtrain_dagster.pipeline.corrections import CorrectionCheck
from xtrain_dagster.releases.registry import Registry
from xtrain_dagster.releases.released import Released, served_answering
from xtrain_dagster.traffic.captures import answer_id
from xtrain_dagster.traffic.database import DamagedError
from xtrain_dagster.traffic.expiry import days_text, kept_since
from xtrain_dagster.traffic.feedback import Feedback, FeedbackLog
from xtrain_dagster.traffic.losses import recent_loss

WAIT_SECONDS, POLL_SECONDS = 5, 0.05
"""For a capture that another server has yet to write."""
NEW_SECONDS = 3600
"""An id is made when its answer begins. An older one is not waited for."""
_THREADS = ThreadPoolExecutor(8, thread_name_prefix="feedback")
"""Their own, so that a locked file holds up no completion."""


class FeedbackRoute:
    def __init__(self, writer: CaptureWriter) -> None:
        self._writer, self._warning = writer, Seldom()
        self._home, self._name = writer.recipe.home, writer.recipe.name
        self._log = FeedbackLog(self._home, self._name)
        self._registry = Registry.of(self._home, self._name)

    async def take(self, sent: Json, served: Released) -> Json:
        """Returns once it is on disk. Raises RequestError."""
        loop, deadline = asyncio.get_running_loop(), time.monotonic() + WAIT_SECONDS
        arrived = datetime.now(UTC)  # Threads that wait for a lock commit in any order.
        while True:
            may_wait = time.monotonic() < deadline
            attempt = partial(self._attempt, sent, served, arrived, may_wait=may_wait)
            if receipt := await loop.run_in_executor(_THREADS, attempt):
                return receipt
            await asyncio.sleep(POLL_SECONDS)

    def _attempt(
        self, sent: Json, served: Released, arrived: datetime, *, may_wait: bool
    ) -> Json | None:
        """None while the capture may still come."""
        settings = self._writer.recipe.current()
        _require_capture(settings)
        try:
            body = read_feedback(sent)
        except RequestError as error:
            for redactor in redactors_of(
                self._home, served.answering.redaction, settings.redaction
            ):
                error = redacted_error(error, redactor)
            raise error from None
        try:
            if about := self._find(body, settings):
                about = about.model_copy(update={"at": arrived})
                return self._keep(body, about, settings, served)
            age = time.time() - (made_at(body.id) or 0)
            if may_wait and abs(age) < NEW_SECONDS:
                return None
            raise self._not_found(body, settings)
        except (XtrainError, OSError, ValueError) as error:  # The last is for a damaged record.
            raise self._not_kept(error) from None

    def _find(self, body: FeedbackBody, settings: Settings) -> Feedback | None:
        has_first = body.choice and self._writer.find(body.id, 0, settings)
        if capture := self._writer.find(body.id, body.choice, settings):
            return entry_about(capture)
        earlier = self._log.latest(answer_id(body.id, body.choice))
        if has_first and not earlier:  # A request's choices are written together.
            raise RequestError("That request has no such choice.", "index", code="invalid_value")
        return earlier

    def _keep(
        self, body: FeedbackBody, about: Feedback, settings: Settings, served: Released
    ) -> Json:
        assert settings.file is not None, "capture is on"
        live = self._answering(self._registry.live_number(), served)
        releases = (self._answering(about.release, served), served.answering, live)
        redactors = redactors_of(
            self._home, *(each.redaction for each in releases), settings.redaction
        )
        check = CorrectionCheck(live, settings.file.recipe, redactors)
        entry = judged(about, body, check, redactors)
        is_new = self._log.add_if_new(entry)
        verdict = {None: "corrected", True: "approved", False: "rejected"}[entry.rating]
        named = {"object": "feedback", "id": body.id, "index": body.choice}
        return named | {"verdict": verdict, "is_new": is_new}

    def _answering(self, number: int | None, served: Released) -> Answering:
        """That of the served release, where the other's can no longer be read."""
        if number and number != served.listing.number:
            with suppress(XtrainError):
                return served_answering(self._registry.folder(number))
        return served.answering

    def _not_found(self, body: FeedbackBody, settings: Settings) -> RequestError:
        assert settings.file is not None, "capture is on"
        reason, code = "No captured answer has this id.", "unknown_id"
        made, serve = made_at(body.id), settings.file.recipe.serve
        if made and made < kept_since(self._home, self._name, serve).timestamp():
            reason += f" Captures expire after {days_text(serve.capture_days)}."
            code = "expired_id"
        elif made and (loss := recent_loss(self._home, self._name)):
            reason += f" {loss}"
        elif made and made <= time.time():
            reason += " An answer is captured once it has ended, if capture is on then."
        return RequestError(reason, "id", HTTPStatus.NOT_FOUND, code)

    def _not_kept(self, error: Exception) -> RequestError:
        if self._warning.is_due():
            is_damaged = isinstance(error, DamagedError)  # Damaged captures are set aside.
            remedy = f" Restore {self._log.database.path} from a backup." if is_damaged else ""
            cause = cause_of(error) if isinstance(error, XtrainError) else failure_text(error)
            self._writer.say(f"Feedback is being refused: {cause}.{remedy}")
        is_full = is_disk_full(error)
        status = HTTPStatus.INSUFFICIENT_STORAGE if is_full else HTTPStatus.SERVICE_UNAVAILABLE
        reason = f"The feedback was not kept: {failure_text(error)}. Send it again later."
        return RequestError(reason, status=status, code="not_kept")


def _require_capture(settings: Settings) -> None:
    if settings.problem:
        reason = f"The feedback was not kept: {settings.hindrance}. Send it again later."
        raise RequestError(reason, status=HTTPStatus.SERVICE_UNAVAILABLE, code="not_kept")
    if not settings.is_on:
        reason = "This server takes no feedback. Set serve.capture: true in its recipe."
        raise RequestError(reason, code="capture_off")
