"""What should be at each destination, against what the listing says is there. It asks nobody."""

from collections.abc import Mapping
from typing import Literal

from xtrain_dagster.base.record import Record
from xtrain_dagster.base.redaction import text_without_secrets
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.releases.decision import Existing, decide
from xtrain_dagster.stages.publish.destinations.table import publishers_of
from xtrain_dagster.stages.publish.publisher import Outgoing, Publisher


class Standing(Record):
    status: Literal["published", "withheld", "not_sent", "due"]
    """`withheld`: it never goes there. `not_sent`: not in this run."""
    address: str
    where: str | None = None
    reason: str | None = None


def why_not_sent(invocation: Invocation, outgoing: Outgoing | None) -> str | None:
    """Why nothing is sent in this run. A release that is yet to be made will be live."""
    if not invocation.recipe.publish.enabled:
        return "publish.enabled is false"
    if not invocation.send:
        return "sending is off"
    objection = outgoing and decide(Existing(outgoing.release, "send"), outgoing.history).objection
    return objection.text if objection else None


def standing_of(
    publisher: Publisher, outgoing: Outgoing | None, why_not: str | None, *, again: bool = False
) -> Standing:
    """`again` makes due what is harmless to repeat."""
    address = text_without_secrets(publisher.address)
    sent = outgoing.release.destinations.get(publisher.name) if outgoing else None
    withheld = publisher.why_withheld(outgoing)
    repeats = again and publisher.repeatable and not why_not and not withheld
    current = publisher.fingerprint(outgoing) if outgoing and not repeats else None
    if sent and (sent.status, sent.request) == ("published", current):
        return Standing(status="published", address=address, where=sent.where)
    if withheld:
        return Standing(status="withheld", address=address, reason=withheld)
    return Standing(status="not_sent" if why_not else "due", address=address, reason=why_not)


def survey(
    invocation: Invocation, outgoing: Outgoing | None, why_not: str | None, *, again: bool = False
) -> dict[str, Standing]:
    """Each destination that the recipe names. A `due` one's reason says what would go there."""
    standings: dict[str, Standing] = {}
    for publisher in publishers_of(invocation.recipe):
        standing = standing_of(publisher, outgoing, why_not, again=again)
        before = waited_for(publisher, standings)
        if standing.status == "due":
            standing = standing.model_copy(update={"reason": publisher.describe()})
        elif standing.status == "published" and before and not (why_not or publisher.repeatable):
            reason = f"{publisher.describe()}, if {' or '.join(before)} gives another address"
            standing = Standing(status="due", address=standing.address, reason=reason)
        standings[publisher.name] = standing
    return standings


def waited_for(publisher: Publisher, standings: Mapping[str, Standing]) -> list[str]:
    return [
        name
        for name in publisher.after
        if name in standings and standings[name].status not in ("published", "withheld")
    ]
