"""What should be at each destination, against what the listing says is there. It asks nobody."""

from collections.abc import Mapping
from typing import Literal

from xtrain_dagster.base.record import Record
from xtrain_dagster.base.redaction import text_without_secrets
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.releases.decision import Existing, decide
from xtrain_dagster.stages.publish.destinations.table import followers_of, publishers_of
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
    return objection_to_sending(outgoing) if outgoing else None


def objection_to_sending(outgoing: Outgoing) -> str | None:
    objection = decide(Existing(outgoing.release, "send"), outgoing.history).objection
    return objection.text if objection else None


def live_instead(invocation: Invocation, outgoing: Outgoing) -> Outgoing | None:
    """For a run that arrives at another release: the live one, which followers may still lack."""
    live = outgoing.history.live
    if live is None or live.number == outgoing.release.number:
        return None
    instead = Outgoing(live, outgoing.registry, outgoing.history)
    return None if why_not_sent(invocation, instead) else instead


def is_behind(invocation: Invocation) -> bool:
    """Whether a destination that follows the live release lacks it, as after a rollback."""
    if why_not_sent(invocation, None) or not (live := invocation.registry.live_number()):
        return False
    history = invocation.registry.inspect()
    if (release := history.numbered(live)) is None:
        return False
    outgoing = Outgoing(release, invocation.registry, history)
    why_not = why_not_sent(invocation, outgoing)
    followers = followers_of(invocation.recipe)
    return any(standing_of(each, outgoing, why_not).status == "due" for each in followers)


def standing_of(
    publisher: Publisher, outgoing: Outgoing | None, why_not: str | None, *, again: bool = False
) -> Standing:
    """`again` makes due what is harmless to repeat."""
    address = text_without_secrets(publisher.address)
    sent = outgoing.release.destinations.get(publisher.name) if outgoing else None
    withheld = publisher.why_withheld(outgoing)
    repeats = again and publisher.repeatable and not why_not and not withheld
    current = publisher.fingerprint(outgoing) if outgoing and not repeats else None
    if outgoing and sent and publisher.holds_one:
        others = (other for _, other in outgoing.earlier(publisher.name))
        if any(other.address == sent.address and other.at > sent.at for other in others):
            sent = None  # Another release has been sent there since.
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
    live = outgoing and live_instead(invocation, outgoing)
    for publisher in publishers_of(invocation.recipe):
        if live and publisher.follows_live:
            standing = standing_of(publisher, live, None, again=again)
        else:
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
