"""Getting one request answered by an endpoint, through its faults. For many threads."""

import threading
import time
from collections.abc import Callable

import httpx2
import openai

from xtrain_dagster.base.errors import UsageError, XtrainError, cause_of, service_failure
from xtrain_dagster.base.retrying import ASKING, causes, is_transient, status_of, wait_asked
from xtrain_dagster.stages.asking.caps import KEPT, Caps
from xtrain_dagster.stages.asking.chat_bodies import Body, ChatBodies
from xtrain_dagster.stages.asking.completions import NO_CREDIT, EndpointError, read_completion
from xtrain_dagster.stages.asking.connection import Connection
from xtrain_dagster.stages.asking.pins import PinnedModel
from xtrain_dagster.stages.asking.request import BYTES_PER_TOKEN, Reply
from xtrain_dagster.stages.asking.stored_replies import KeyedRequest

MOST_TIMEOUTS = 3
MOST_REJECTED = 2
"""With more in a row, the fault is not the prompts'."""
RATE_WINDOW_SECONDS = 70
"""Limits are by the minute, so a 429 is waited out until nothing has been answered for so long."""


class Endpoint:
    def __init__(
        self, model: PinnedModel, timeout_seconds: float, caps: Caps, say: Callable[[str], None]
    ) -> None:
        self.model, self.caps, self.say = model, caps, say
        self.name = f"The endpoint of {model.field} ({model.spec.host})"
        self.connection = Connection(model.spec, model.read_key(), timeout_seconds)
        self._bodies = ChatBodies(model.spec)
        self._stopped, self._lock = threading.Event(), threading.Lock()
        self._reason: BaseException | None = None
        self._not_before, self._last_answer = 0.0, time.monotonic()
        self._in_flight = self._rejected = 0
        self._has_answered = False

    def stop(self, reason: BaseException) -> None:
        """Nothing more is sent, and every request that is left raises the first reason."""
        self._reason = self._reason or reason
        self._stopped.set()

    def sleep(self, seconds: float) -> None:
        if self._stopped.wait(seconds) and self._reason:
            raise self._reason

    def answer(self, keyed: KeyedRequest, temperature: float) -> Reply:
        tries = faults = timeouts = 0
        while True:
            body = self._bodies.body(keyed, temperature)
            try:
                return self._booked(keyed, body)
            except (EndpointError, openai.APIConnectionError) as error:
                if isinstance(error, EndpointError) and error.status in (400, 422):
                    if not (change := self._bodies.adapt(keyed, body, error.said)):
                        return self._rejection(error, keyed)
                    self.say(f"{self.name} refused a field, so {change}.")
                    continue
                tries += 1
                faults += status_of(error) != 429
                timeouts += isinstance(error, openai.APITimeoutError)
                if timeouts >= MOST_TIMEOUTS or not self._may_repeat(error, tries, faults):
                    raise self._given_up(error, keyed) from None
                self._not_before = max(self._not_before, time.monotonic() + wait_asked(error))
            self.sleep(ASKING.pause(tries, 0))

    def _rejection(self, error: EndpointError, keyed: KeyedRequest) -> Reply:
        """An unknown complaint is of the one prompt where like requests are answered."""
        while self._in_flight and not self._has_answered:
            self.sleep(0.01)
        with self._lock:
            self._rejected += 1
            is_alone = self._has_answered and self._rejected <= MOST_REJECTED
        if not is_alone or NO_CREDIT.search(error.said):
            raise self._given_up(error, keyed) from None
        self.say(f"{self.name} rejected a prompt: {self.connection.shown(error.said)}.")
        return Reply(failure="refused", cause=f"the endpoint answered {error.status}")

    def _may_repeat(self, error: Exception, tries: int, faults: int) -> bool:
        if not is_transient(error) or NO_CREDIT.search(str(error)):
            return False
        if wait_asked(error) > ASKING.longest_wait:
            return False
        if status_of(error) != 429:
            return faults <= len(ASKING.pauses)
        is_recent = time.monotonic() - self._last_answer < RATE_WINDOW_SECONDS
        return tries <= len(ASKING.pauses) or is_recent

    def _booked(self, keyed: KeyedRequest, body: Body) -> Reply:
        booked, reply = self.caps.book(keyed) or 0, None
        try:
            self.sleep(0)
            while (left := self._not_before - time.monotonic()) > 0:
                self.sleep(left)
            reply = self._sent(keyed, body)
            self._last_answer = time.monotonic()
            return reply
        except (EndpointError, openai.APITimeoutError) as error:
            if _may_be_charged(error):
                reply = Reply(prompt_tokens=keyed.request.size // BYTES_PER_TOKEN, is_counted=False)
            raise
        finally:
            self.caps.settle(booked, reply)

    def _sent(self, keyed: KeyedRequest, body: Body) -> Reply:
        began, beside = time.monotonic(), self._count(1)
        try:
            content = self.connection.post(body)
            seconds = (time.monotonic() - began) / max(beside, self._in_flight)
            reply = read_completion(content, keyed, seconds)
            self._has_answered, self._rejected = True, 0
        except EndpointError as error:
            if not error.failure:
                raise
            if error.failure == "too long":
                self.say(f"{self.name} has no room for a prompt together with max_tokens.")
            return Reply(failure=error.failure)
        finally:
            self._count(-1)
        if not reply.is_counted:
            self.say(f"{self.name} gives no usage, so its tokens and their cost are estimated.")
        return reply

    def _count(self, change: int) -> int:
        with self._lock:
            self._in_flight += change
            return self._in_flight

    def _given_up(self, error: Exception, keyed: KeyedRequest) -> XtrainError:
        status, field = status_of(error), self.model.field
        said = self.connection.shown(str(error) if status else cause_of(_first_cause(error)))
        what = f"answered {status}" if status else "did not answer"
        what = f"{self.name} {what}: {said}."
        if status == 402 or NO_CREDIT.search(str(error)):
            return UsageError(f"{what} Add credit there, and run again. {KEPT}.")
        if status in (401, 403):
            variable = self.model.spec.api_key_env
            advice = f"Check the key in {variable}, and that it may use {field}.model."
            unnamed = f"No key was sent: name its variable in {field}.api_key_env."
            return UsageError(f"{what} {advice if variable else unnamed}")
        if status in (404, 405):
            return UsageError(f"{what} Check {field}.model, and {field}.url: most end in /v1.")
        if status and status < 400:
            return UsageError(f"{what} No redirect is followed. Give the address in {field}.url.")
        if keyed.request.about:
            what += f" It was asked about the row {keyed.request.about[0]}."
        advice = f"Check {field}.model, {field}.max_tokens and {field}.extra_body."
        return service_failure(error, f"{what} {KEPT}.", advice)


def _may_be_charged(error: Exception) -> bool:
    if isinstance(error, EndpointError):
        return error.may_be_charged
    return isinstance(error.__cause__, httpx2.ReadTimeout)


def _first_cause(error: Exception) -> Exception:
    """The client itself says only "Connection error"."""
    return [each for each in causes(error) if isinstance(each, Exception) and str(each)][-1]
