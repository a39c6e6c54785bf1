"""A registry at one moment: its releases, and which is live, champion or rolled back."""

from typing import ClassVar, NamedTuple

from xtrain_dagster.base.record import Record, Stored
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


class Damaged(Record):
    """A release whose listing cannot be read, with what its receipt says if that can."""

    problem: str
    weights: str | None = None
    checkpoint: str | None = None
    entries: dict[str, str] | None = None
    parent: tuple[str, int] | None = None
    """The recipe and the number of the release that it was trained from."""


class Snapshot(Record):
    releases: tuple[Release, ...]
    state: State
    damaged: dict[int, Damaged] = {}
    """By number. They are not among `releases`."""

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
        """The number of a champion that is gone or damaged. The live release remembers it."""
        if (live := self.live) is None or live.beats_champion:
            return None
        number = live.judgements[live.last_gate].references.get("champion")
        if number and self._counts(number):
            return None if self.numbered(number) else number
        # Nothing says that a damaged release is not the champion, unless a later one has won.
        winner = self.champion.number if self.champion and self.champion.beats_champion else 0
        doubtful = [n for n in self.damaged if winner < n < live.number and self._counts(n)]
        return next((n for n in doubtful if n not in self.state.pruned), None)

    def _counts(self, number: int) -> bool:
        return number >= self._counted_from and number not in self.state.rolled_back

    @property
    def _counted_from(self) -> int:
        out = self.state.rolled_back
        return max((number for number in self.state.new_tests if number not in out), default=0)

    @property
    def standing(self) -> list[Release]:
        out = {*self.state.rolled_back, *self.state.pruned}
        return [each for each in self.releases if each.number not in out]

    @property
    def before_live(self) -> list[int]:
        """The numbers that a rollback may go back to, newest first, damaged or not."""
        numbers = {*(each.number for each in self.releases), *self.damaged}
        numbers -= {*self.state.rolled_back, *self.state.pruned}
        return sorted((n for n in numbers if n < (self.state.live or 0)), reverse=True)

    def has_weights(self, release: Release) -> bool:
        return release.number not in self.state.pruned

    def numbered(self, number: int | None) -> Release | None:
        return next((each for each in self.releases if each.number == number), None)

    def holding(self, weights: str, bundle: str) -> Release | None:
        wanted = (weights, bundle)
        return next((each for each in self.releases if (each.weights, each.bundle) == wanted), None)


class Packaging(NamedTuple):
    settings: str
    """As in `Release.packaging`."""
    gates_off: frozenset[str]
    """The gates on the served weights that the recipe turns off."""


def already_judged(
    snapshot: Snapshot, stage: str, question: str, packaging: Packaging | None
) -> Release | None:
    """The release for which this stage answered this very question, if that answer stands.

    A gate's stands when the run can only arrive at an existing release (so a rerun after publishing
    or after a rollback does nothing), and when the weights are the live ones (so a new port does
    not run the gate again). Old weights in new packaging must face today's releases, and so must
    the unquantized form of the live release, which no later gate would compare with it.

    A stage before training has no `packaging`. Its answer stands for the live release, and for one
    that was rolled back in favour of the release that it had been compared with.
    """
    live = snapshot.state.live
    for release in reversed(snapshot.releases):
        judgement = release.judgements.get(stage)
        if not judgement or judgement.question != question:
            continue
        if packaging is None:
            stands = live in (release.number, judgement.references.get("live"))
        elif release.number == live:
            unpacks = packaging.gates_off & release.judgements.keys()
            stands = not unpacks and live not in snapshot.state.new_tests
        else:
            stands = release.packaging == packaging.settings
        if stands:
            return release
    return None
