"""Sending a release to each destination that lacks it."""

from dataclasses import dataclass, field

from xtrain_dagster.base.errors import StageError
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.core.stage import Reporter
from xtrain_dagster.stages.publish.destinations.table import publishers_of
from xtrain_dagster.stages.publish.publisher import Outgoing
from xtrain_dagster.stages.publish.survey import Standing, standing_of, waited_for, why_not_sent


@dataclass
class SendResult:
    standings: dict[str, Standing] = field(default_factory=dict)
    sent: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Sender:
    reporter: Reporter

    def deliver(self, invocation: Invocation, number: int, *, again: bool) -> SendResult:
        """One destination's failure holds up only those that need its answer."""
        from xtrain_dagster.stages.publish.wire import SendError  # It loads httpx.

        done, failures = SendResult(), dict[str, SendError]()
        for publisher in publishers_of(invocation.recipe):
            name, outgoing = publisher.name, Outgoing.of(invocation.registry, number)
            why_not = why_not_sent(invocation, outgoing)  # A rollback may have come meanwhile.
            if waiting := waited_for(publisher, done.standings):
                why_not = f"it waits for {' and '.join(waiting)}"
            standing = standing_of(publisher, outgoing, why_not, again=again)
            if standing.status == "due":
                # These load cryptography, which an idle run does without.
                from xtrain_dagster.stages.publish.delivery_log import DeliveryLog
                from xtrain_dagster.stages.publish.transfer import Transfer

                log = DeliveryLog(invocation.home, invocation.registry, number)
                if not done.sent and not failures:
                    log.require_intact()
                self.reporter.log(f"Sending to {name}: {publisher.describe()}")
                try:
                    done.notices += Transfer(publisher, log, self.reporter).run().notices
                    done.sent.append(name)
                except SendError as error:
                    failures[name] = error
                standing = standing_of(publisher, log.outgoing(), "it failed")
            done.standings[name] = standing
        if not failures:
            return done
        lines = [f"Release {number} is made, and has not reached every destination."]
        for name, each in done.standings.items():
            lines.append(f"  {name}: {failures.get(name) or each.reason or each.status}")
        failure = StageError("\n".join([*lines, "Running again sends only what is missing."]))
        failure.transient = any(error.transient for error in failures.values())
        failure.retry_after = max(error.retry_after for error in failures.values())
        raise failure
