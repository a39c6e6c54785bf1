"""Bringing the live release to the recipe's Ollama, where a rollback did not reach it."""

from collections.abc import Callable
from functools import partial

from xtrain_dagster.base.errors import StageError
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.core.stage import Silence
from xtrain_dagster.stages.bundle.ollama.modelfile import OLLAMA_MODEL
from xtrain_dagster.stages.publish.destinations.table import followers_of
from xtrain_dagster.stages.publish.placements import placements_of
from xtrain_dagster.stages.publish.publisher import Outgoing
from xtrain_dagster.stages.publish.sender import Sender
from xtrain_dagster.stages.publish.survey import why_not_sent


def missed_rollback(invocation: Invocation) -> bool:
    """It asks nobody."""
    registry, followers = invocation.registry, followers_of(invocation.recipe)
    if why_not_sent(invocation, None) or not followers or not registry.live_number():
        return False
    history = registry.inspect()
    if (live := history.live) is None or live.verdict == "ungated":
        return False
    if not (registry.folder(live.number) / "bundle" / OLLAMA_MODEL).is_file():
        return False  # No run could send it.
    return any(
        placed.may_be_rolled_back(history) and follower.is_at(placed)
        for placed in placements_of(registry)
        for follower in followers
    )


def catch_up(invocation: Invocation, log: Callable[[str], None]) -> None:
    """At a run's start, since it may take hours and then be refused. A failure does not stop it."""
    if not missed_rollback(invocation) or not (live := invocation.registry.live_number()):
        return
    log(f"Ollama missed a rollback, so release {live} is sent there first.")
    outgoing, followers = Outgoing.of(invocation.registry, live), followers_of(invocation.recipe)
    why_not = partial(why_not_sent, invocation)
    try:
        done = Sender(Silence()).deliver_to(followers, invocation.home, outgoing, why_not)
    except StageError as error:
        log(str(error))
        return
    if any(each.status != "published" for each in done.standings.values()):
        log(str(done.failure(f"Ollama still lacks release {live}.", "The run goes on.")))
