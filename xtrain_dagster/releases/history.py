"""A registry at one moment: its releases, and which is live, champion or rolled back."""

from typing import ClassVar

from xtrain_dagster.record import Record, Stored
from xtrain_dagster.releases.release import Release


class NewTest(Record):
    """An operator's word that a release's test is out of date, and the one to use in its place."""

    digest: str
    """The SHA-256 of the test, which also names its file."""
    reason: str


class State(Stored):
    """The registry's only mutable file. A release exists once this file counts it."""

    FORMAT: ClassVar[int] = 2

    latest: int = 0
    live: int | None = None
    rolled_back: tuple[int, ...] = ()
    pruned: tuple[int, ...] = ()
    """Releases whose tensors `xtrain gc` has removed. All else of them stays."""
    new_tests: dict[int, NewTest] = {}
    """By the release that was live when each was accepted."""


class Snapshot(Record):
    releases: tuple[Release, ...]
    state: State

    @property
    def live(self) -> Release | None:
        return self.numbered(self.state.live)

    @property
    def champion(self) -> Release | None:
        """The first release, or the last that clearly beat the champion of its day.

        Accepting a new test starts the count again, at the release that was live then.
        """
        standing = [each for each in self.standing if each.number >= self._counted_from]
        winners = [each for each in standing if each.beats_champion]
        return winners[-1] if winners else next(iter(standing), None)

    @property
    def lost_champion(self) -> int | None:
        """The number of a champion whose record is gone. The live release remembers it."""
        if (live := self.live) is None or live.beats_champion:
            return None
        number = live.judgements[live.last_gate].references.get("champion")
        counts = number and number >= self._counted_from and number not in self.state.rolled_back
        return number if counts and not self.numbered(number) else None

    @property
    def _counted_from(self) -> int:
        out = self.state.rolled_back
        return max((number for number in self.state.new_tests if number not in out), default=0)

    @property
    def standing(self) -> list[Release]:
        out = {*self.state.rolled_back, *self.state.pruned}
        return [each for each in self.releases if each.number not in out]

    def has_weights(self, release: Release) -> bool:
        return release.number not in self.state.pruned

    def numbered(self, number: int | None) -> Release | None:
        return next((each for each in self.releases if each.number == number), None)

    def holding(self, weights: str, bundle: str) -> Release | None:
        wanted = (weights, bundle)
        return next((each for each in self.releases if (each.weights, each.bundle) == wanted), None)
