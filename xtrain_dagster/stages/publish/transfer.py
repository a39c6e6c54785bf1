"""Getting one release to one destination exactly once."""

import json
import time
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from xtrain_dagster.base.redaction import text_without_secrets
from xtrain_dagster.base.retrying import Backoff
from xtrain_dagster.core.stage import Reporter
from xtrain_dagster.releases.release import Delivery
from xtrain_dagster.stages.publish.delivery_log import CONFIRMABLE, DeliveryLog
from xtrain_dagster.stages.publish.publisher import Absent, Arrived, Outgoing, Publisher
from xtrain_dagster.stages.publish.wire import SendError, is_worth_retrying

MAX_ANSWER_CHARACTERS = 20_000


@dataclass(frozen=True)
class Transfer:
    publisher: Publisher
    log: DeliveryLog
    reporter: Reporter

    def run(self) -> Arrived:
        """Raises SendError, with no secret in it."""

        def announce(error: BaseException, seconds: float) -> None:
            self.reporter.log(f"{self.publisher.name}: {error}. Trying again in {seconds:.0f} s.")

        return self._backoff.call(self._try, announce=announce)

    @property
    def _backoff(self) -> Backoff:
        return Backoff(self.publisher.recipe.publish.retry_seconds, when=is_worth_retrying)

    def _try(self) -> Arrived:
        outgoing = self.log.outgoing()
        last = outgoing.release.destinations.get(self.publisher.name)
        if last and last.not_before and last.address == self._scrubbed(self.publisher.address):
            _wait_until(last.not_before, self._backoff.longest_wait)
        if last and last.request != self.publisher.fingerprint(outgoing):
            last = None
        doubtful = last if last and last.status == "unconfirmed" else None
        try:
            seen = self._look(outgoing, doubtful)
        except SendError as error:
            # Looking sends nothing, so what was in doubt stays so, and nothing else becomes so.
            status = "unconfirmed" if doubtful else "failed"
            raise self._failed(
                outgoing, error, status=status, answer=last and last.answer
            ) from None
        if not isinstance(seen, Arrived):
            seen = self._send(outgoing, seen.before if seen else None)
        where = seen.where and self._scrubbed(seen.where)
        self._record(
            outgoing, status="published", answer=seen.answer, where=where, private=seen.private
        )
        return seen

    def _look(self, outgoing: Outgoing, doubtful: Delivery | None) -> Arrived | Absent | None:
        publisher = self.publisher
        seen = publisher.look(outgoing, doubtful)
        if publisher.repeatable or not doubtful:
            return seen
        if isinstance(seen, Absent):  # The server may still be at work on it.
            time.sleep(publisher.timeout)
            seen = publisher.look(outgoing, doubtful)
        if seen is None:
            raise SendError(
                "a request may have arrived, and the service does not say, so it was not "
                f"repeated. Look there, then run: xtrain confirm {outgoing.release.recipe} "
                f"{publisher.name} --arrived, or --lost"
            )
        return seen

    def _send(self, outgoing: Outgoing, before: object) -> Arrived:
        self._record(outgoing, status="unconfirmed", answer=before)
        try:
            return self.publisher.send(outgoing, self.reporter)
        except SendError as error:
            if error.status == 409 and self.publisher.name in CONFIRMABLE:
                error.cause += (
                    f" If it is there already: xtrain confirm {outgoing.release.recipe} "
                    f"{self.publisher.name} --arrived"
                )
            status = "unconfirmed" if error.unanswered else "failed"
            fields = {"status": status, "answer": before, "http_status": error.status}
            raise self._failed(outgoing, error, **fields) from None

    def _failed(self, outgoing: Outgoing, error: SendError, **fields: Any) -> SendError:
        error.cause = self._scrubbed(error.cause)[:600].rstrip(".")
        wait = timedelta(seconds=error.retry_after)
        not_before = datetime.now(UTC) + wait if wait else None
        self._record(outgoing, error=error.cause, not_before=not_before, **fields)
        return error

    def _record(self, outgoing: Outgoing, answer: object = None, **fields: Any) -> None:
        text = self._scrubbed(json.dumps(answer))
        try:
            kept = json.loads(text[:MAX_ANSWER_CHARACTERS], parse_constant=str)
        except ValueError:
            kept = text[:MAX_ANSWER_CHARACTERS]
        last = outgoing.release.destinations.get(self.publisher.name)
        fields.setdefault("private", bool(last and last.private))
        delivery = Delivery(
            request=self.publisher.fingerprint(outgoing),
            address=self._scrubbed(self.publisher.address),
            at=datetime.now(UTC),
            answer=kept,
            **fields,
        )
        self.log.record(self.publisher.name, delivery)

    def _scrubbed(self, text: str) -> str:
        """A server may repeat the key that it was given."""
        return text_without_secrets(text, self.publisher.secrets)


def _wait_until(moment: datetime, longest_wait: float) -> None:
    seconds = (moment - datetime.now(UTC)).total_seconds()
    if seconds > longest_wait:
        cause = f"it asked for no request before {moment:%Y-%m-%d %H:%M} UTC"
        raise SendError(cause, transient=True, retry_after=seconds)
    time.sleep(max(0, seconds))
