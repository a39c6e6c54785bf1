"""After a rollback, bringing the live release to the destinations that hold only one."""

from xtrain_dagster.base.errors import StageError, UsageError
from xtrain_dagster.base.home import Home
from xtrain_dagster.base.redaction import text_without_secrets
from xtrain_dagster.recipe.release import Ollama, Publish
from xtrain_dagster.recipe.schema import Recipe
from xtrain_dagster.releases.release import Release
from xtrain_dagster.stages.publish.destinations.table import PUBLISHERS, publishers_of
from xtrain_dagster.stages.publish.publisher import Outgoing, Publisher
from xtrain_dagster.stages.publish.sender import Sender, SendResult
from xtrain_dagster.stages.publish.survey import Standing, objection_to_sending


def follow_rollback(
    sender: Sender, home: Home, outgoing: Outgoing, recipe: Recipe | None, *, send: bool | None
) -> SendResult:
    """With `send` None, only a destination that was asked to follow the live release gets it.

    `recipe` is None if it is broken or gone.
    """
    named = [each for each in publishers_of(recipe) if each.holds_one] if recipe else []
    chosen = [each for each in named if send or (each.follows_live and _was_asked(each, outgoing))]
    if not any(each.follows_live for each in chosen):
        chosen += _remembered(outgoing)
    if send is False or (recipe and not recipe.publish.enabled):
        chosen = []
    unready = {}
    for publisher in chosen:
        try:
            publisher.check()
        except UsageError as error:  # The Hub's missing token must not hold Ollama back.
            address = text_without_secrets(publisher.address)
            unready[publisher.name] = Standing(
                status="not_sent", address=address, reason=str(error)
            )
    ready = [each for each in chosen if each.name not in unready]
    done = sender.deliver_to(ready, home, outgoing, objection_to_sending)
    done.standings |= unready
    done.notices += _left_behind(outgoing, chosen)
    return done


def failure_to_follow(done: SendResult, release: Release) -> StageError | None:
    if all(each.status == "published" for each in done.standings.values()):
        return None
    return done.failure(
        f"Release {release.number} is live here, and not at every destination.",
        f"To try again, run the same command with --to {release.number}.",
    )


def _was_asked(publisher: Publisher, outgoing: Outgoing) -> bool:
    sent = (each.destinations.get(publisher.name) for each in outgoing.history.releases)
    return text_without_secrets(publisher.address) in {each.address for each in sent if each}


def _remembered(outgoing: Outgoing) -> list[Publisher]:
    """An Ollama that the rollback concerns, named by `--set` or by a recipe that is gone."""
    history = outgoing.history
    concerned = {outgoing.release.number, *history.state.rolled_back}
    sent = [r.destinations.get("ollama") for r in history.releases if r.number in concerned]
    last = max((each for each in sent if each and each.where), key=lambda e: e.at, default=None)
    if last is None or last.where is None:
        return []
    # Sending to an Ollama that is named in full reads no other section.
    publish = Publish(ollama=Ollama(url=last.address, model=last.where))
    return publishers_of(Recipe.model_construct(publish=publish))


def _left_behind(outgoing: Outgoing, chosen: list[Publisher]) -> list[str]:
    live, notices = outgoing.release, []
    names = {each.name for each in PUBLISHERS.values() if each.holds_one}
    for name in sorted(names - {each.name for each in chosen}):
        held = [
            (sent.at, release.number)
            for release in outgoing.history.releases
            if (sent := release.destinations.get(name)) and sent.status == "published"
        ]
        if held and max(held)[1] != live.number:
            notices.append(
                f"{name} still has release {max(held)[1]}. To change that: "
                f"xtrain rollback {live.recipe} --to {live.number} --send"
            )
    return notices
