"""Sending a release to each destination that lacks it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from filelock import FileLock

from xtrain_dagster.base.errors import StageError
from xtrain_dagster.base.home import Home
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.core.stage import Reporter
from xtrain_dagster.releases.registry import Registry
from xtrain_dagster.stages.publish.publisher import Outgoing, Publisher
from xtrain_dagster.stages.publish.survey import Standing, standing_of, waited_for, why_not_sent

if TYPE_CHECKING:
    from xtrain_dagster.stages.publish.wire import SendError


@dataclass
class SendResult:
    standings: dict[str, Standing] = field(default_factory=dict)
    sent: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    failures: "dict[str, SendError]" = field(default_factory=dict)

    def failure(self, opening: str, advice: str) -> StageError:
        lines = [
            f"  {name}: {self.failures.get(name) or each.reason or each.status}"
            for name, each in self.standings.items()
        ]
        failure, errors = StageError("\n".join([opening, *lines, advice])), self.failures.values()
        failure.transient = any(error.transient for error in errors)
        failure.retry_after = max((error.retry_after for error in errors), default=0)
        return failure


def sending_lock(home: Home, registry: Registry, destination: str) -> FileLock:
    return FileLock(home.locks / f"send-{registry.root.name}-{destination}.lock")


@dataclass(frozen=True)
class Sender:
    reporter: Reporter

    def deliver(
        self,
        invocation: Invocation,
        publishers: Sequence[Publisher],
        outgoing: Outgoing,
        *,
        again: bool,
    ) -> SendResult:
        """For a run, which fails with any destination."""
        for publisher in publishers:
            publisher.is_overridden = invocation.file.is_overridden(
                f"publish.{publisher.name}", "meta.run_name"
            )
        why_not = partial(why_not_sent, invocation)
        done = self.deliver_to(publishers, invocation.home, outgoing, why_not, again=again)
        if done.failures:
            number = outgoing.release.number
            raise done.failure(
                f"Release {number} is made, and has not reached every destination.",
                "Running again sends only what is missing.",
            )
        return done

    def deliver_to(
        self,
        publishers: Sequence[Publisher],
        home: Home,
        outgoing: Outgoing,
        why_not: Callable[[Outgoing], str | None],
        *,
        again: bool = False,
    ) -> SendResult:
        """One destination's failure holds up only those that need its answer."""
        done, registry, number = SendResult(), outgoing.registry, outgoing.release.number
        for publisher in publishers:
            # Or a run's release could arrive after the one that a rollback has sent meanwhile.
            with sending_lock(home, registry, publisher.name):
                outgoing = Outgoing.of(registry, number)
                reason = why_not(outgoing)
                if waiting := waited_for(publisher, done.standings):
                    reason = f"it waits for {' and '.join(waiting)}"
                standing = standing_of(publisher, outgoing, reason, again=again)
                is_believed = standing.status == "published" and not reason
                if standing.status == "due" or (
                    is_believed and not publisher.still_holds(outgoing)
                ):
                    standing = self._transfer(publisher, home, outgoing, done)
            done.standings[publisher.name] = standing
        return done

    def _transfer(
        self, publisher: Publisher, home: Home, outgoing: Outgoing, done: SendResult
    ) -> Standing:
        # These load cryptography and httpx, which an idle run does without.
        from xtrain_dagster.stages.publish.delivery_log import DeliveryLog
        from xtrain_dagster.stages.publish.transfer import Transfer
        from xtrain_dagster.stages.publish.wire import SendError

        log = DeliveryLog(home, outgoing.registry, outgoing.release.number)
        if not done.sent and not done.failures:
            log.require_intact()
        self.reporter.log(f"Sending to {publisher.name}: {publisher.describe()}")
        try:
            done.notices += Transfer(publisher, log, self.reporter).run().notices
            done.sent.append(publisher.name)
        except SendError as error:
            done.failures[publisher.name] = error
        return standing_of(publisher, log.outgoing(), "it failed")
