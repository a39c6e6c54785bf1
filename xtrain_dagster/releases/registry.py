"""One recipe's releases, and which of them is live."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from xtrain_dagster.errors import PassingError, StageError, UsageError, cause_of
from xtrain_dagster.models.weights import weights_in
from xtrain_dagster.recipe.train import WarmStart
from xtrain_dagster.record import Record, Stored
from xtrain_dagster.releases.release import LISTING, TRAINED_ROWS, Parent, Reference, Release, Role


class State(Stored):
    """The registry's only mutable file. A release exists once this file counts it."""

    latest: int = 0
    live: int | None = None
    rolled_back: tuple[int, ...] = ()
    pruned: tuple[int, ...] = ()
    """Releases whose tensors `xtrain gc` has removed. All else of them stays."""


class Snapshot(Record):
    releases: tuple[Release, ...]
    state: State

    @property
    def live(self) -> Release | None:
        return self.numbered(self.state.live)

    @property
    def champion(self) -> Release | None:
        """The first release, or the last that clearly beat the champion of its day."""
        standing = self.standing
        winners = [each for each in standing if each.beats_champion]
        return winners[-1] if winners else next(iter(standing), None)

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


@dataclass(frozen=True)
class Registry:
    root: Path

    def folder(self, number: int) -> Path:
        return self.root / f"{number:04d}"

    def snapshot(self) -> Snapshot:
        path = self.root / "state.json"
        try:
            state = State.read(path) if path.exists() else State()
            releases = []
            for number in range(1, state.latest + 1):
                path = self.folder(number) / LISTING
                if path.parent.exists():
                    releases.append(Release.read(path))
        except (OSError, ValueError) as error:
            cause = cause_of(error)
            raise StageError(f"{path} is damaged ({cause}). Restore it from a backup.") from None
        snapshot = Snapshot(releases=tuple(releases), state=state)
        if state.live and not snapshot.live:
            raise StageError(
                f"The live release's folder, {self.folder(state.live)}, is gone. "
                "Restore it from a backup."
            )
        return snapshot

    def usable(self, number: int | None = None) -> Release:
        """The release of that number, by default the live one, if it still has its weights."""
        snapshot, recipe = self.snapshot(), self.root.name
        release = snapshot.live if number is None else snapshot.numbered(number)
        if release is None:
            missing = f"yet. Make one with: xtrain run {recipe}" if number is None else f"{number}."
            raise UsageError(f"{recipe} has no release {missing}")
        self.require_weights(snapshot, release)
        return release

    def live_number(self) -> int | None:
        """For a server that asks often and must stay up: None also if the state is unreadable."""
        try:
            return State.read(self.root / "state.json").live
        except (OSError, ValueError, UsageError):
            return None

    def reference(self, role: Role, release: Release) -> Reference:
        folder, name = self.folder(release.number), f"release {release.number}"
        weights = weights_in(folder, name, release.weights, release.base_model)
        return Reference(role=role, release=release.number, weights=weights, folder=folder)

    def parent(self, release: Release, settings: WarmStart) -> Parent:
        folder, name = self.folder(release.number), f"release {release.number}"
        weights = weights_in(folder / "checkpoint", name, release.checkpoint, release.base_model)
        rows = folder / TRAINED_ROWS
        return Parent(release=release.number, weights=weights, trained_rows=rows, settings=settings)

    def add(self, expected: State, fill: Callable[[Path, int], Release]) -> Release:
        """Make a release with `fill(folder, number)` and put it live, in one step or not at all."""
        with self._lock():
            state = self.snapshot().state
            if state.live != expected.live:
                raise PassingError(
                    f"Release {state.live} went live during this run, and the gate has not "
                    "compared the candidate with it. Run the recipe again."
                )
            number, scratch = state.latest + 1, self.root / ".scratch"
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir()
            release = fill(scratch, number)
            release.write(scratch / LISTING)
            if self.folder(number).exists():
                # Left by a run that was killed before the state counted it, or the state was lost.
                self.folder(number).rename(self.root / f".uncounted-{release.created_at:%s%f}")
            scratch.rename(self.folder(number))
            self._write(state.model_copy(update={"latest": number, "live": number}))
        return release

    def amend(self, number: int, change: Callable[[Release], Release]) -> None:
        with self._lock():
            path, scratch = self.folder(number) / LISTING, self.root / ".listing"
            # Written outside the release, where a kill could leave a file that no receipt names.
            change(Release.read(path)).write(scratch)
            scratch.replace(path)

    def roll_back(self, number: int | None) -> Release:
        """Make `number` live, by default the last release before the live one that still stands."""
        with self._lock():
            snapshot = self.snapshot()
            state, live = snapshot.state, snapshot.live
            if live is None:
                raise UsageError(f"{self.root.name} has no release yet.")
            earlier = [each.number for each in snapshot.standing if each.number < live.number]
            target = snapshot.numbered(max(earlier, default=None) if number is None else number)
            if target is None:
                wanted = f"before {live.number} to go back to" if number is None else number
                raise UsageError(f"{self.root.name} has no release {wanted}.")
            self.require_weights(snapshot, target)
            undone = {*state.rolled_back, *range(target.number + 1, live.number + 1)}
            rolled_back = tuple(sorted(undone - {target.number}))
            changes = {"live": target.number, "rolled_back": rolled_back}
            self._write(state.model_copy(update=changes))
        return target

    def require_weights(self, snapshot: Snapshot, release: Release) -> None:
        if not snapshot.has_weights(release):
            raise UsageError(
                f"The weights of release {release.number} were removed to free space. Its "
                f"receipt and reports are in {self.folder(release.number)}."
            )

    def prune(self, choose: Callable[[Snapshot], set[int]]) -> None:
        """Mark releases as having no weights. The choice is made where no rollback can cross it."""
        with self._lock():
            snapshot = self.snapshot()
            self._set_pruned(snapshot.state, {*snapshot.state.pruned, *choose(snapshot)})

    def mark_restored(self, number: int) -> None:
        with self._lock():
            state = self.snapshot().state
            self._set_pruned(state, set(state.pruned) - {number})

    def _set_pruned(self, state: State, numbers: set[int]) -> None:
        if numbers != set(state.pruned):
            self._write(state.model_copy(update={"pruned": tuple(sorted(numbers))}))

    def mend_link(self) -> None:
        """A run may have been killed between writing the state and moving the link."""
        with self._lock():
            self._link(self.snapshot().state)

    def _write(self, state: State) -> None:
        state.write(self.root / "state.json")
        self._link(state)

    def _link(self, state: State) -> None:
        """Point `live` at the live release, for servers that mount the folder."""
        if state.live:
            link = self.root / ".live"
            link.unlink(missing_ok=True)
            link.symlink_to(self.folder(state.live).name)
            link.replace(self.root / "live")

    def _lock(self) -> FileLock:
        return FileLock(self.root / ".lock")
