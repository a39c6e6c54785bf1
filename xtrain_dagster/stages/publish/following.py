"""After a rollback, bringing the live release to the destinations that hold only one."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from xtrain_dagster.base.errors import StageError, UsageError
from xtrain_dagster.base.home import Home
from xtrain_dagster.base.redaction import text_without_secrets
from xtrain_dagster.recipe.release import Ollama, Publish
from xtrain_dagster.recipe.schema import Recipe
from xtrain_dagster.releases.release import Release
from xtrain_dagster.stages.publish.destinations.ollama import OllamaPublisher
from xtrain_dagster.stages.publish.destinations.table import PUBLISHERS, publishers_of
from xtrain_dagster.stages.publish.placements import Placement, placements_of
from xtrain_dagster.stages.publish.publisher import Outgoing, Publisher
from xtrain_dagster.stages.publish.sender import Sender, SendResult, sending_lock
from xtrain_dagster.stages.publish.survey import Standing, objection_to_sending
from xtrain_dagster.stages.publish.wire import SendError


def follow_rollback(
    sender: Sender, home: Home, outgoing: Outgoing, recipe: Recipe | None, *, send: bool | None
) -> SendResult:
    """With `send` None, a model in Ollama is replaced, and none is created.

    `recipe` is None if it is broken or gone.
    """
    following = Following(sender, home, outgoing, recipe, send)
    named = [each for each in publishers_of(recipe) if each.holds_one] if recipe else []
    asked = named if send and recipe and recipe.publish.enabled else []
    own = next((each for each in named if isinstance(each, OllamaPublisher)), None)
    with sending_lock(home, outgoing.registry, OllamaPublisher.name):  # A run may be sending.
        placements = placements_of(outgoing.registry)
    latest = next((each for each in placements if not each.is_overridden), None)

    for publisher in (each for each in asked if each.follows_live):
        following.deliver(publisher)
    for placed in placements:
        is_own = own.is_at(placed) if own else not recipe and placed == latest
        if placed.release == outgoing.release.number or (is_own and asked):
            continue
        if is_own or placed.may_be_rolled_back(outgoing.history):
            following.replace(placed, own, is_own=is_own)
        elif placed.is_overridden:
            following.done.notices.append(f"{placed} keeps release {placed.release}.")
    for publisher in (each for each in asked if not each.follows_live):
        following.deliver(publisher)
    following.done.notices += _left_behind(outgoing, asked)
    return following.done


@dataclass(frozen=True)
class Following:
    sender: Sender
    home: Home
    outgoing: Outgoing
    recipe: Recipe | None
    send: bool | None
    done: SendResult = field(default_factory=SendResult)

    def deliver(self, publisher: Publisher) -> None:
        try:
            publisher.check()
        except UsageError as error:  # The Hub's missing token must not hold Ollama back.
            self._miss(publisher, str(error))
            return
        done = self.sender.deliver_to([publisher], self.home, self.outgoing, objection_to_sending)
        name = self._free_name(publisher)
        self.done.standings[name] = done.standings[publisher.name]
        if failure := done.failures.get(publisher.name):
            if publisher.follows_live:  # There may be several.
                failure.cause += f" (at {self.done.standings[name].address})"
            self.done.failures[name] = failure
        self.done.notices.extend(done.notices)

    def replace(self, placed: Placement, own: OllamaPublisher | None, *, is_own: bool) -> None:
        """`own` is the recipe's Ollama, and `is_own` says whether `placed` is that one."""
        publisher = own if own and is_own else self._publisher_for(placed)
        publisher.is_overridden = placed.is_overridden and not is_own
        path = placed.path(self.outgoing.registry)
        has = f"has release {placed.release}" if placed.release else "may have another release"
        if self.send is False:
            said = f"{placed} still {has}, and --no-send keeps it so."
            self._leave(publisher, placed, said)
            return
        try:
            publisher.check()
            is_there = publisher.has_release(self.outgoing, None if is_own else placed.release)
        except (SendError, UsageError) as error:
            cause = text_without_secrets(str(error)).rstrip(".")
            advice = f"If that Ollama is gone for good, delete {path}."
            self._miss(publisher, f"{placed} could not be asked: {cause}. {advice}")
            return
        if not is_there:
            path.unlink(missing_ok=True)
            self.done.notices.append(f"{placed} was removed or replaced, so nothing went there.")
        elif self._is_wanted(placed, own, is_own=is_own):
            self.deliver(publisher)
        else:
            said = f"{placed} still {has}, and the recipe no longer sends there."
            self._leave(publisher, placed, f"{said} To stop serving it: ollama rm {placed.model}")

    def _leave(self, publisher: Publisher, placed: Placement, said: str) -> None:
        if placed.may_be_rolled_back(self.outgoing.history):
            self._miss(publisher, said)
        else:
            self.done.notices.append(said)

    def _is_wanted(self, placed: Placement, own: OllamaPublisher | None, *, is_own: bool) -> bool:
        """False for one that the user has withdrawn from."""
        if self.recipe and not self.recipe.publish.enabled:
            return False
        # A daemon's OLLAMA_HOST need not be this shell's.
        is_by_variable = bool(own and not own.has_own_url and own.model == placed.model)
        return is_own or is_by_variable or placed.is_overridden

    def _publisher_for(self, placed: Placement) -> OllamaPublisher:
        publish = self.recipe.publish if self.recipe else Publish()
        ollama = Ollama(url=placed.address, model=placed.model)
        # Sending to an Ollama that is named in full reads no other section.
        recipe = Recipe.model_construct(publish=publish.model_copy(update={"ollama": ollama}))
        return OllamaPublisher(recipe)

    def _miss(self, publisher: Publisher, reason: str) -> None:
        address = text_without_secrets(publisher.address)
        standing = Standing(status="not_sent", address=address, reason=reason)
        self.done.standings[self._free_name(publisher)] = standing

    def _free_name(self, publisher: Publisher) -> str:
        taken = sum(name.split()[0] == publisher.name for name in self.done.standings)
        return f"{publisher.name} {taken + 1}" if taken else publisher.name


def failure_to_follow(done: SendResult, release: Release) -> StageError | None:
    if all(each.status == "published" for each in done.standings.values()):
        return None
    return done.failure(
        f"Release {release.number} is live here, and not at every destination.",
        f"To try again, run the same command with --to {release.number}.",
    )


def _left_behind(outgoing: Outgoing, asked: list[Publisher]) -> Iterator[str]:
    live = outgoing.release
    names = {each.name for each in PUBLISHERS.values() if each.holds_one and not each.follows_live}
    for name in sorted(names - {each.name for each in asked}):
        held = [
            (sent.at, release.number)
            for release in outgoing.history.releases
            if (sent := release.destinations.get(name)) and sent.status == "published"
        ]
        if held and max(held)[1] != live.number:
            yield (
                f"{name} still has release {max(held)[1]}. To change that: "
                f"xtrain rollback {live.recipe} --to {live.number} --send"
            )
